"""Networks that are built by timm, and the files that its users have."""

import argparse
import json

import pytest
import safetensors.torch
import timm
import torch
from torchvision.transforms.functional import normalize

from captioning import CaptioningError
from captioning.encoders import networks
from captioning.encoders.encoder import Encoder

CPU = torch.device("cpu")


def saved(name, path):
    torch.save(timm.create_model(name).state_dict(), path)
    return str(path)


def test_another_networks_weights_are_refused(tmp_path, caplog):
    file = saved("test_vit", tmp_path / "vit.pth")
    with pytest.raises(CaptioningError, match=r"does not fit test_resnet \(it has no conv1"):
        Encoder("test_resnet", 64, file, CPU)
    assert not caplog.messages  # timm would list each of the file's names


@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod."])
def test_a_training_scripts_checkpoint_is_unwrapped(tmp_path, prefix):
    plain = saved("test_resnet", tmp_path / "plain.pth")
    weights = {prefix + key: tensor for key, tensor in torch.load(plain).items()}
    checkpoint = {"epoch": 3, "args": argparse.Namespace(lr=0.1), "state_dict": weights}
    torch.save(checkpoint, wrapped := tmp_path / "last.pth.tar")
    assert len({Encoder("test_resnet", 64, str(x), CPU).identity for x in (plain, wrapped)}) == 1


def test_a_head_of_several_layers_is_no_sign_of_a_larger_network(tmp_path):
    saved("levit_128s", file := tmp_path / "levit.pth")
    assert not networks.build("levit_128s", 224, file)[1]


@pytest.mark.parametrize(
    ("name", "size", "side"), [("pit_ti_224", 224, 7), ("crossvit_tiny_240", 240, None)]
)
@torch.no_grad()
def test_a_network_that_hides_its_maps_gives_them_or_says_so(name, size, side):
    backbone = networks.Timm(timm.create_model(name, num_classes=0).eval())
    if not hasattr(backbone.network, "forward_intermediates"):
        with pytest.raises(CaptioningError, match="Upgrade timm"):
            backbone(torch.rand(1, 3, size, size))
    else:
        rows, columns = backbone(torch.rand(1, 3, size, size)).shape[2:]
        assert rows == columns > 1 and side in (None, rows)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    weights = timm.create_model("test_resnet").state_dict()
    safetensors.torch.save_file(weights, file := tmp_path / "model.safetensors")
    card = {"input_size": [3, 96, 96], "mean": [0.1] * 3, "std": [0.2] * 3, "classifier": "fc"}
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": card}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def download(repo_id, filename, **_):
        return str(tmp_path / filename)

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    assert networks.default_size("hf-hub:me/mine") == 96
    encoder = Encoder("hf-hub:me/mine", 96, None, CPU)
    assert encoder.digest == Encoder("test_resnet", 96, str(file), CPU).digest
    assert list(encoder.backbone.mean) == [0.1] * 3


@torch.no_grad()
def test_clips_resnet_loads_from_its_trunk_alone_and_takes_any_size(tmp_path):
    network = timm.create_model("resnet50_clip.openai", zero_init_last=False).half().float().eval()
    weights = {key: tensor.half() for key, tensor in network.state_dict().items()}
    safetensors.torch.save_file(weights, whole := tmp_path / "whole.safetensors")
    trunk = {k: x for k, x in weights.items() if not k.startswith("head") and "batches" not in k}
    safetensors.torch.save_file(trunk, part := tmp_path / "trunk.safetensors")

    images = torch.rand(1, 3, 64, 64)
    prepared = normalize(images, timm.data.OPENAI_CLIP_MEAN, timm.data.OPENAI_CLIP_STD)
    expected = network.forward_features(prepared).permute(0, 2, 3, 1)
    ours = Encoder("clip-resnet50", 64, str(part), CPU)
    for encoder in (ours, Encoder("resnet50_clip.openai", 64, str(whole), CPU)):
        torch.testing.assert_close(encoder(images), expected, rtol=1e-3, atol=1e-3)
        assert "Copyright (c) 2021 OpenAI" in encoder.licence_notice()
    odd = Encoder("clip-resnet50", 100, str(whole), CPU)
    assert odd.shape == (4, 4, 2048) and odd.digest == ours.digest


def test_a_file_without_the_batch_norms_statistics_is_refused(tmp_path):
    torch.save(
        dict(timm.create_model("test_resnet").named_parameters()), file := tmp_path / "a.pth"
    )
    with pytest.raises(CaptioningError, match=r"no .*running_mean\). Give --encoder the name"):
        Encoder("test_resnet", 64, str(file), CPU)


def test_another_tools_name_for_a_timm_model_is_explained():
    with pytest.raises(CaptioningError, match=r"Give resnet18\."):
        Encoder("timm:resnet18", 64, None, CPU)


def test_the_digest_is_of_the_weights_before_any_resizing(tmp_path):
    file = saved("test_vit", tmp_path / "vit.pth")
    other = saved("test_vit", tmp_path / "other.pth")
    digests = [
        Encoder("test_vit", n, x, CPU).digest for n, x in ((64, file), (96, file), (64, other))
    ]
    assert digests[0] == digests[1] != digests[2]

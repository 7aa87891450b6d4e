import copy
import functools
import sys
import types

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torchvision.transforms.functional import normalize

import captioning
from captioning import CaptioningError
from captioning.encoders import backbone
from captioning.encoders.encoder import Encoder, pooled

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (7, 64, 64, 3), np.uint8)


def normalised(pixels):
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    return normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.mark.parametrize(
    ("name", "prefix"), [("resnet18", ""), ("resnet50-detr", "model.backbone.conv_encoder.model.")]
)
@torch.no_grad()
def test_a_resnet_equals_torchvisions(name, prefix, tmp_path):
    network = torchvision.models.get_model(name.removesuffix("-detr"))
    for _ in range(3):
        network(normalised(PIXELS[:2]))  # gives the batch norms statistics of their own
    torch.save(network.state_dict(prefix=prefix), tmp_path / "weights.pth")
    expected = torch.nn.Sequential(*list(network.eval().children())[:-2])(normalised(PIXELS))
    found = Encoder(name, 64, str(tmp_path / "weights.pth"), CPU).encode(PIXELS)
    np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), rtol=2e-3, atol=2e-3)


@torch.no_grad()
def test_vgg19_gives_the_papers_grid(tmp_path):
    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])
    torch.save(layers.state_dict(prefix="features."), tmp_path / "vgg.pth")
    assert Encoder("vgg19", 224, str(tmp_path / "vgg.pth"), CPU).shape == (14, 14, 512)
    found = Encoder("vgg19", 64, str(tmp_path / "vgg.pth"), CPU).encode(PIXELS[:1])
    expected = layers[:-1](normalised(PIXELS[:1])).permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-5)


def test_features_do_not_depend_on_neighbours(weights):
    encoder = Encoder("resnet18", 64, str(weights), CPU)
    assert np.array_equal(encoder.encode(PIXELS)[6], encoder.encode(PIXELS[6:])[0])


def test_it_stops_if_the_weights_cannot_be_had(monkeypatch):
    def unreachable(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(CaptioningError, match=r"no network.*--encoder-weights"):
        Encoder("resnet18", 64, None, CPU)


def test_wrong_weights_are_refused(weights, tmp_path):
    (tmp_path / "junk.pth").write_bytes(b"junk")
    for path, cause in (
        (weights, "does not fit resnet50 .* Give --encoder the name"),
        (tmp_path / "junk.pth", "damaged"),
        (tmp_path / "no.pth", "not exist"),
    ):
        with pytest.raises(CaptioningError, match=cause):
            Encoder("resnet50", 64, str(path), CPU)


def test_a_deeper_networks_weights_are_refused(cli, tiny, tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), file := tmp_path / "34.pth")
    outcome = cli("train", "soft", **tiny | {"encoder_weights": file}, out=tmp_path / "run")
    assert outcome.code == 1 and "34.pth holds a larger network than resnet18" in outcome.err
    assert Encoder("resnet34", 64, str(file), CPU).shape == (2, 2, 512)  # as the message advises
    assert not Encoder("resnet34", 64, str(file), CPU).spare_weights
    assert "layer1.2.conv1.weight" in Encoder("resnet18.a1_in1k", 64, str(file), CPU).spare_weights


@pytest.mark.parametrize(
    ("name", "size", "signed"),
    [
        ("test_resnet", 64, False),
        ("test_convnext", 64, True),
        ("test_vit", 64, True),  # a class token
        ("vit_wee_patch16_reg1_gap_256", 64, True),  # a register token
        ("test_mambaout", 64, True),  # channels last
    ],
)
@torch.no_grad()
def test_a_timm_name_gives_timms_own_last_map(name, size, signed, tmp_path):
    sized = {"img_size": size} if "vit" in name else {}
    network = timm.create_model(name, **sized).eval()
    safetensors.torch.save_file(network.state_dict(), file := tmp_path / "w.safetensors")
    card = network.pretrained_cfg
    images = normalize(
        torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, card["mean"], card["std"]
    )
    (expected,) = network.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    encoder = Encoder(name, size, str(file), CPU)
    np.testing.assert_allclose(
        encoder.encode(PIXELS), expected.permute(0, 2, 3, 1), rtol=2e-3, atol=2e-3
    )
    cells = torch.from_numpy(encoder.encode(PIXELS)).float()
    evened = (backbone.layer_norm if signed else backbone.root)(cells)
    assert evened.isfinite().all() and torch.equal(encoder.grid.normalise(cells), evened)


@torch.no_grad()
def test_dinov2_equals_the_model_of_transformers(tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr(timm, "create_model", functools.partial(timm.create_model, depth=2))
    config = transformers.Dinov2Config(
        hidden_size=384, num_hidden_layers=2, num_attention_heads=6, image_size=98
    )
    network = transformers.Dinov2Model(config).eval()
    for parameter in network.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    network.save_pretrained(tmp_path)
    tuned = safetensors.torch.load_file(tmp_path / "model.safetensors")
    safetensors.torch.save_file(
        tuned | {"head.bias": torch.zeros(9)}, file := tmp_path / "tuned.safetensors"
    )
    expected = network(normalised(PIXELS[:2, :56, :56])).last_hidden_state[:, 1:]
    found = Encoder("dinov2-small", 56, str(file), CPU)
    cells = found.encode(PIXELS[:2, :56, :56]).reshape(2, 16, 384)
    np.testing.assert_allclose(cells, expected, rtol=2e-3, atol=2e-3)


def test_a_grid_pools_the_cells(weights):
    pixels = PIXELS.repeat(2, 1).repeat(2, 2)
    whole, coarse, same = (Encoder("resnet18", 128, str(weights), CPU, n) for n in (None, 2, 4))
    expected = whole.encode(pixels).astype(float).reshape(7, 2, 2, 2, 2, 512).mean((2, 4))
    np.testing.assert_allclose(coarse.encode(pixels), expected, rtol=2e-3, atol=2e-3)
    assert coarse.identity != whole.identity == same.identity
    with pytest.raises(CaptioningError, match="--grid 5 is finer than the 4x4"):
        Encoder("resnet18", 128, str(weights), CPU, 5)


@pytest.mark.parametrize("side", [3, 4, 5])
def test_any_grid_is_pooled_without_what_a_mac_lacks(side, monkeypatch):
    maps = torch.rand(2, 3, 7, 8, dtype=torch.float64)
    expected = torch.nn.functional.adaptive_avg_pool2d(maps, side)
    monkeypatch.delattr(torch.nn.functional, "adaptive_avg_pool2d")
    torch.testing.assert_close(pooled(maps, side), expected)


def test_only_dense_maps_are_pooled(monkeypatch):
    """MPS pools a ViT's view of its tokens wrongly."""
    monkeypatch.setattr(torch.nn.functional, "adaptive_avg_pool2d", lambda maps, side: maps)
    view = torch.rand(2, 17, 6)[:, 1:].mT.unflatten(2, (4, 4))
    assert not view.is_contiguous() and pooled(view, 2).is_contiguous()


def test_the_batch_is_halved_until_it_fits_the_gpu(weights, monkeypatch):
    def small_gpu(module, inputs):
        if len(inputs[0]) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    encoder, most = Encoder("resnet18", 64, str(weights), CPU), 1
    expected = encoder.encode(PIXELS)
    encoder.register_forward_pre_hook(small_gpu)
    np.testing.assert_allclose(encoder.encode(PIXELS), expected, rtol=2e-3, atol=2e-3)
    most = 0
    monkeypatch.setattr(Encoder, "forward", lambda self, images: small_gpu(self, [images]))
    with pytest.raises(CaptioningError, match="Memory ran out"):
        Encoder("resnet18", 64, str(weights), CPU)


def test_it_works_beside_a_users_own_choice_of_tf32(weights, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    Encoder("resnet18", 64, str(weights), CPU)
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_bf16_features_are_close_to_those_of_fp32(weights):
    full, low = (
        Encoder("resnet18", 64, str(weights), CPU, None, precision).encode(PIXELS).astype(float)
        for precision in ("fp32", "bf16")
    )
    assert 0 < np.linalg.norm(low - full) < 0.02 * np.linalg.norm(full)


@torch.no_grad()
def test_siglip_equals_the_model_of_transformers(tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr(timm, "create_model", functools.partial(timm.create_model, depth=2))
    config = transformers.SiglipVisionConfig(image_size=64, num_hidden_layers=2)
    network = transformers.SiglipVisionModel(config).eval()
    weights = {
        "vision_model." + name.removeprefix("vision_model."): x.add_(0.02 * torch.randn_like(x))
        for name, x in network.state_dict().items()
    }
    safetensors.torch.save_file(weights, file := tmp_path / "model.safetensors")
    images = torch.rand(2, 3, 64, 64)
    found = Encoder("siglip-base", 64, str(file), CPU)(images).flatten(1, 2)
    torch.testing.assert_close(found, network(2 * images - 1)[0], rtol=1e-3, atol=1e-3)


def test_it_stays_frozen_and_its_hooks_fire(weights):
    encoder, calls = Encoder("resnet18", 64, str(weights), CPU).train(), []
    assert not any(x.training for x in encoder.modules())
    assert not any(x.requires_grad for x in encoder.parameters())
    layers = [x for x in encoder.modules() if isinstance(x, torch.nn.Conv2d)]
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    encoder.encode(PIXELS[:1])
    assert len(layers) == 20 and set(calls) == set(layers)


def test_a_words_gradient_by_the_pixels_equals_finite_differences(runs, toy):
    model = captioning.load(runs / "soft")
    encoder, decoder = copy.deepcopy(model.encoder).double(), model.decoder.double()
    images = model.image_tensor(toy / "scenes" / "0001.png").double()
    images = (images + 0.01 * torch.rand_like(images)).requires_grad_()  # max pooling has no ties
    tokens = model.token_tensor("a red circle")

    def word(images):
        return decoder(features := encoder(images), tokens).log_prob[0, 0, 2], features

    by_pixels, by_features = torch.autograd.grad((out := word(images))[0], (images, out[1]))
    assert (out[1] == 0).any() and by_features.abs().max() < 1e3
    move = 1e-8 * torch.randn_like(images)
    slope = (word(images + move)[0] - word(images - move)[0]) / 2
    assert (by_pixels * move).sum().item() == pytest.approx(slope.item(), rel=1e-3, abs=0)


def test_an_encoder_from_a_notebooks_cell_is_refused(cli, tiny, tmp_path, monkeypatch):
    cell = types.ModuleType("cell")
    cell.patches = lambda: torch.nn.Conv2d(3, 4, 32, stride=32)
    monkeypatch.setitem(sys.modules, "cell", cell)
    settings = {"data": tiny["data"], "encoder": "cell:patches", "wandb": "off"}
    outcome = cli("train", "soft", **settings, out=tmp_path / "run")
    assert outcome.code == 1 and "%%writefile" in outcome.err

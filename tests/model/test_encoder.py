import huggingface_hub
import numpy as np
import pytest
import torch
import torchvision
from torchvision.transforms.functional import normalize

from captioning import CaptioningError
from captioning.model.encoder import Encoder

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (7, 64, 64, 3), np.uint8)


def normalised(pixels):
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    return normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@torch.no_grad()
def test_a_resnet_equals_torchvisions(name, tmp_path):
    network = getattr(torchvision.models, name)()
    for _ in range(3):
        network(normalised(PIXELS))  # gives the batch norms statistics of their own
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    expected = torch.nn.Sequential(*list(network.eval().children())[:-2])(normalised(PIXELS))
    found = Encoder(name, 64, str(tmp_path / "weights.pth"), CPU)(PIXELS)
    np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), rtol=2e-3, atol=2e-3)


@torch.no_grad()
def test_vgg19_gives_the_papers_grid(tmp_path):
    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])
    torch.save(layers.state_dict(prefix="features."), tmp_path / "vgg.pth")
    assert Encoder("vgg19", 224, str(tmp_path / "vgg.pth"), CPU).shape == (14, 14, 512)
    found = Encoder("vgg19", 64, str(tmp_path / "vgg.pth"), CPU)(PIXELS[:1])
    expected = layers[:-1](normalised(PIXELS[:1])).permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-5)


def test_features_do_not_depend_on_neighbours(weights):
    encoder = Encoder("resnet18", 64, str(weights), CPU)
    assert np.array_equal(encoder(PIXELS)[6], encoder(PIXELS[6:])[0])


def test_it_stops_if_the_weights_cannot_be_had(monkeypatch):
    def unreachable(*arguments):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(CaptioningError, match=r"no network.*--encoder-weights"):
        Encoder("resnet18", 64, None, CPU)


def test_wrong_weights_are_refused(weights, tmp_path):
    (tmp_path / "junk.pth").write_bytes(b"junk")
    for path, cause in (
        (weights, "does not fit"),
        (tmp_path / "junk.pth", "damaged"),
        (tmp_path / "no.pth", "not exist"),
    ):
        with pytest.raises(CaptioningError, match=cause):
            Encoder("resnet50", 64, str(path), CPU)

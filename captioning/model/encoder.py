"""The frozen CNN that turns a photograph into a grid of annotation vectors."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision import models

from captioning.console import log
from captioning.errors import CaptioningError

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


def resnet(build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """A ResNet without its pooling and classifier: 7x7 cells at 224 pixels."""

    def trunk() -> nn.Module:
        network = nn.Sequential()
        for name, layer in list(build().named_children())[:-2]:
            network.add_module(name, layer)
        return network

    return trunk


def vgg19() -> nn.Module:
    """VGG-19 up to its last pooling, as in the paper: 14x14x512 at 224 pixels."""
    network = nn.Sequential()
    network.add_module("features", models.vgg19().features[:-1])
    return network


@dataclass(frozen=True)
class Backbone:
    build: Callable[[], nn.Module]  # its parameters are named as in the published weights
    repository: str  # on Hugging Face


ENCODERS = {
    "resnet18": Backbone(resnet(models.resnet18), "timm/resnet18.a1_in1k"),
    "resnet50": Backbone(resnet(models.resnet50), "timm/resnet50.a1_in1k"),
    "vgg19": Backbone(vgg19, "timm/vgg19.tv_in1k"),
}


class Encoder:
    """Not a `Module`, so that nothing can put it in training mode or hand it to an optimiser."""

    def __init__(self, name: str, size: int, weights: str | None, device: torch.device) -> None:
        self.name, self.size, self.device = name, size, device
        self.batch_size = 64 if device.type == "cuda" else 4
        with torch.device("meta"):
            network = ENCODERS[name].build().eval().requires_grad_(False)
        _load(network, Path(weights) if weights else _download(name), name)
        self.digest = _digest(network)
        _fold_batch_norms(network)
        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.shape: tuple[int, ...] = self._forward(np.zeros((1, size, size, 3), np.uint8)).shape[
            1:
        ]

    @property
    def identity(self) -> str:
        """Differs whenever the features of a picture would."""
        return f"{self.name}-{self.size}-{self.digest}"

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """(B, size, size, 3) bytes -> (B, rows, columns, D) in half precision.

        Batches are filled up to one size, since the rounding of a convolution depends on it.
        """
        filler = np.zeros((-len(pixels) % self.batch_size, *pixels.shape[1:]), np.uint8)
        batches = np.concatenate([pixels, filler]).reshape(-1, self.batch_size, *pixels.shape[1:])
        return np.concatenate([self._forward(batch) for batch in batches])[: len(pixels)]

    @torch.inference_mode()
    def _forward(self, pixels: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(pixels).to(self.device) / 255
        images = (images - images.new_tensor(MEAN)) / images.new_tensor(DEVIATION)
        maps: Tensor = self._network(images.permute(0, 3, 1, 2))
        return maps.permute(0, 2, 3, 1).half().cpu().numpy()


def _download(name: str) -> Path:
    repository, file = ENCODERS[name].repository, "model.safetensors"
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    log.info("Fetching the weights of %s from huggingface.co/%s", name, repository)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise CaptioningError(
            f"The pretrained weights of {name} could not be fetched from huggingface.co/"
            f"{repository} ({str(error).splitlines()[0]}). Check the connection, or get {file} "
            "another way and pass it with --encoder-weights."
        ) from error


def _load(network: nn.Module, path: Path, name: str) -> None:
    remedy = f"Give --encoder-weights a .safetensors or .pth file of torchvision's {name}."
    try:
        if path.suffix == ".safetensors":
            weights = safetensors.torch.load_file(path)
        else:
            weights = dict(torch.load(path, map_location="cpu", weights_only=True))
    except FileNotFoundError as error:
        raise CaptioningError(f"{path} does not exist. {remedy}") from error
    except Exception as error:  # on a foreign file, torch.load raises nearly anything
        raise CaptioningError(f"{path} is damaged, or holds no weights. {remedy}") from error
    state = {}
    for key, blank in network.state_dict().items():
        if key.endswith("num_batches_tracked"):  # older files lack this unused counter
            state[key] = torch.tensor(0)
        elif key in weights and weights[key].shape == blank.shape:
            state[key] = weights[key].float()
        else:
            raise CaptioningError(f"{path} does not fit {name}: see its {key}. {remedy}")
    network.load_state_dict(state, assign=True)


def _digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]


def _fold_batch_norms(network: nn.Module) -> None:
    """A frozen batch norm is an affine map, which the convolution before it can take over."""
    for block in list(network.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(block.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(block, first, fuse_conv_bn_eval(conv, norm))
                setattr(block, second, nn.Identity())

"""A backbone, frozen and made fast, from pixels to half-precision cells."""

import hashlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.encoders import fusion, networks
from captioning.encoders.backbone import Backbone
from captioning.system import devices, plugins
from captioning.system.errors import CaptioningError


class Grid(NamedTuple):
    """All that a decoder knows of its encoder."""

    rows: int
    columns: int
    depth: int
    normalise: Callable[[Tensor], Tensor]


class Encoder:
    """Not a `Module`, so that nothing can put it in training mode or hand it to an optimiser."""

    def __init__(
        self,
        name: str,
        size: int,
        weights: str | None,
        device: torch.device,
        side: int | None = None,
        precision: devices.Precision = "fp32",
    ) -> None:
        """`side` pools the cells to that many rows and columns."""
        self.name, self.size, self.device, self.precision = name, size, device, precision
        self.batch_size = 64 if device.type == "cuda" else 4
        file = Path(weights) if weights else None
        backbone = networks.build(name, size, file)
        self.spare_weights = backbone.load(file)  # a sign that they are a deeper network's
        self.digest = _digest(backbone)
        self._backbone = self._frozen(backbone)

        self._side: int | None = None
        trial = self._trial()
        _, rows, columns, depth = trial.shape
        if backbone.signed is None:  # noise gives exact zeros, and nothing less, only after a ReLU
            backbone.signed = bool(trial.min() != 0)
        if side and side > min(rows, columns):
            raise CaptioningError(
                f"--grid {side} is finer than the {rows}x{columns} cells that {name} gives at "
                f"{size} pixels. Lower it, or raise --image-size."
            )
        if side and (side, side) != (rows, columns):
            self._side = rows = columns = side
        self.shape = (rows, columns, depth)
        self.grid = Grid(rows, columns, depth, backbone.normalise)

    @property
    def identity(self) -> str:
        """Differs with the network, its weights and its grid."""
        pooled = f"-grid{self._side}" if self._side else ""
        return re.sub(r"[^\w.-]", "-", self.name) + f"-{self.size}{pooled}-{self.digest}"

    @property
    def cache_names(self) -> list[str]:
        """Where its features are kept, and then where others are that serve as well."""
        name = self.identity
        if plugins.is_plugin(self.name):  # its author may change the code and keep the weights
            module = plugins.imported("--encoder", self.name.partition(":")[0] + ":")
            name += "-" + hashlib.sha256(Path(inspect.getfile(module)).read_bytes()).hexdigest()[:8]
        return [f"{name}-bf16", name] if self.precision == "bf16" else [name]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """(B, size, size, 3) bytes -> (B, rows, columns, D) in half precision.

        Batches are filled up to one size, since the rounding of a convolution depends on it.
        """
        filler = np.zeros((-len(pixels) % self.batch_size, *pixels.shape[1:]), np.uint8)
        batches = np.concatenate([pixels, filler]).reshape(-1, self.batch_size, *pixels.shape[1:])
        return np.concatenate([self._forward(batch) for batch in batches])[: len(pixels)]

    @torch.no_grad()
    def _forward(self, pixels: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) / 255
        images = self._backbone.preprocess(images)
        # Left to itself, cuDNN would round fp32 convolutions to TF32.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with exact, devices.autocast(self.device, self.precision):
            maps = self._backbone(images)
        if not isinstance(maps, Tensor) or maps.ndim != 4:
            raise CaptioningError(
                f"--encoder {self.name} must return one tensor of (images, features, rows, "
                "columns). Leave out its pooling and its classifier."
            )
        if self._side:
            maps = F.adaptive_avg_pool2d(maps.float(), self._side)
        return maps.permute(0, 2, 3, 1).half().cpu().numpy()

    def _frozen(self, backbone: Backbone) -> Backbone:
        backbone.eval().requires_grad_(False)
        if isinstance(backbone, networks.Trunk):
            fusion.fold_batch_norms(backbone)
        bf16 = self.precision == "bf16"
        for layer in backbone.modules():
            if bf16 and type(layer) in (nn.Conv2d, nn.Linear):  # or autocast would, for every batch
                layer.bfloat16()
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
        if isinstance(backbone, networks.Trunk) and fusion.can_fuse(self.device, bf16):
            fusion.fuse_residual_blocks(backbone)
        return backbone.to(self.device)

    def _trial(self) -> np.ndarray:
        noise = np.random.default_rng(0).integers(0, 256, (1, self.size, self.size, 3), np.uint8)
        try:
            return self(noise)
        except (RuntimeError, AssertionError) as error:  # timm asserts its sizes
            raise CaptioningError(
                f"--encoder {self.name} fails on a picture of {self.size} pixels a side "
                f"({str(error).splitlines()[0]}). Give the --image-size that it was made for."
            ) from error


def _digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]

"""The frozen encoder, from pixels to a grid of annotation vectors."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import EncoderSettings
from captioning.encoders import networks
from captioning.encoders.backbone import Backbone
from captioning.encoders.tiles import Tiles, grid_boxes
from captioning.system import devices, plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError, needing_memory


class Grid(NamedTuple):
    """The shape of an encoder's output and how to rescale it: all that a decoder needs to know."""

    rows: int
    columns: int
    depth: int
    normalise: Callable[[Tensor], Tensor]


class Encoder(nn.Module):
    """A backbone with its preprocessing. It is frozen, and stays in evaluation mode."""

    _anchor: Tensor  # has the device and dtype, as a backbone may have no weights

    def __init__(
        self,
        name: str,
        size: int,
        weights: str | None,
        device: torch.device,
        side: int | None = None,
        precision: devices.Precision = "fp32",
        tiles: Tiles | None = None,
    ) -> None:
        """`side` pools the cells to that many rows and columns. With `tiles`, a cell is a tile."""
        super().__init__()
        self.name, self.size, self.precision = name, size, precision
        self.register_buffer("_anchor", torch.zeros((), device=device), persistent=False)
        self.batch_size = 64 if device.type == "cuda" else 4
        self.tiles = tiles
        if tiles:
            self.size, self.batch_size = tiles.picture_size, self.batch_size // 4
        backbone, self.spare_weights = networks.build(
            name, size, Path(weights) if weights else None
        )
        self.digest = _digest(backbone)
        self.backbone = self._freeze(backbone)
        self.eval()

        self._side: int | None = None
        cells = self._encode_noise()
        code = str(sorted(plugins.source_hashes([name]).items()))
        self._computation = _short_hash(cells.tobytes() + code.encode())
        if plugins.is_plugin(name) and self._mixes_pictures():
            self.batch_size = 1
        _, rows, columns, depth = cells.shape
        if backbone.signed is None:  # a minimum of exactly zero is the sign of a final ReLU
            backbone.signed = bool(cells.min() != 0)
        if side and side > min(rows, columns):
            raise CaptioningError(
                f"--grid {side} is finer than the {rows}x{columns} cells that {name} gives at "
                f"{size} pixels. Lower it, or raise --image-size."
            )
        if side and (side, side) != (rows, columns):
            self._side = rows = columns = side
        self.shape = (rows, columns, depth)
        self.grid = Grid(rows, columns, depth, backbone.normalise)
        self.boxes = tiles.boxes() if tiles else grid_boxes(rows, columns)  # (rows, columns, 4)

    def train(self, mode: bool = True) -> "Encoder":
        return super().train(False)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def identity(self) -> str:
        """A name that differs with the network, its arguments, its weights and its grid."""
        name, has_arguments, arguments = self.name.partition("(")
        name += f"-{_short_hash(arguments.encode())}" if has_arguments else ""
        cells = f"-grid{self._side}" if self._side else ""
        cells += f"-{self.tiles.name}" if self.tiles else ""
        return re.sub(r"[^\w.-]", "-", name) + f"-{self.size}{cells}-{self.digest}"

    def licence_notice(self) -> str:
        """The text that must go beside a copy of the encoder's weights."""
        source, licence = self.backbone.source, self.backbone.licence
        if not licence:
            return f"The encoder is {self.name}. Add the terms of its weights here.\n"
        notice = (
            f"The encoder is {self.name}, converted from huggingface.co/{source} or from weights "
            f"derived from those. That page has its authors and its licence: {licence}.\n"
        )
        for name in (str(source).rpartition("/")[2], licence):  # the first has its copyright line
            text = Path(__file__).with_name("licences") / f"{name}.txt"
            if text.exists():
                return f"{notice}\n{text.read_text(encoding='utf-8')}"
        return notice

    @property
    def arithmetic(self) -> str:
        """Differs between encoders of one `cache_name` whose features differ, even by rounding.

        It is the batch size, and a hash of a plug-in's code and of the features of one fixed
        picture. Those features change with the kind of device and with the libraries.
        """
        return f"batch{self.batch_size}-{self._computation}"

    @property
    def cache_name(self) -> str:
        """The name of its folder in the feature cache."""
        name = self.identity
        if plugins.is_plugin(self.name):  # its author may change the code and keep the weights
            module = plugins.imported("--encoder", self.name.partition(":")[0] + ":")
            file = getattr(module, "__file__", None)
            if not file:
                raise CaptioningError(
                    f"--encoder {self.name} is not in a file, so its cached features could outlive "
                    "an edit. Move it to one; in a notebook, %%writefile does that."
                )
            name += "-" + _short_hash(Path(file).read_bytes())
        return f"{name}-bf16" if self.precision == "bf16" else name

    def forward(self, images: Tensor) -> Tensor:
        """RGB from 0 to 1, (B, 3, size, size) -> (B, rows, columns, D)."""
        with devices.autocast(self.device, self.precision):
            inputs = self.backbone.preprocess(images)
            if self.tiles:
                maps = self.tiles.encode(self.backbone.summarise, inputs)
            else:
                maps = self.backbone(inputs)
        if not isinstance(maps, Tensor) or maps.ndim != 4:
            raise CaptioningError(
                f"--encoder {self.name} must return one tensor of (images, features, rows, "
                "columns). Leave out its pooling and its classifier."
            )
        maps = maps.to(images.dtype)
        if self._side:
            maps = pooled(maps, self._side)
        return maps.permute(0, 2, 3, 1)

    @torch.no_grad()
    def encode(self, pixels: np.ndarray, fill_batches: bool = True) -> np.ndarray:
        """Encodes (B, size, size, 3) bytes as (B, rows, columns, D) in half precision.

        A convolution may round differently at another batch size. So for the cache, `fill_batches`
        pads every batch to the same size.
        """
        missing = -len(pixels) % self.batch_size if fill_batches else 0
        filler = np.zeros((missing, *pixels.shape[1:]), np.uint8)
        batches = torch.from_numpy(np.concatenate([pixels, filler])).split(self.batch_size)
        try:
            grids = [self(self.as_images(batch)).half().cpu().numpy() for batch in batches]
            return np.concatenate(grids)[: len(pixels)]
        except torch.OutOfMemoryError:
            if self.batch_size == 1:
                raise
        self.batch_size //= 2
        log.info("The GPU's memory ran out, so the encoder's batch is now %d.", self.batch_size)
        return self.encode(pixels, fill_batches)

    def as_images(self, pixels: Tensor) -> Tensor:
        """Converts (B, size, size, 3) bytes to the input of `forward`."""
        return pixels.to(self.device).permute(0, 3, 1, 2).to(self._anchor.dtype) / 255

    def _freeze(self, backbone: Backbone) -> Backbone:
        """Turns off gradients, and puts the weights in the type and layout that run fastest."""
        backbone.eval().requires_grad_(False)
        bf16 = self.precision == "bf16"
        for layer in backbone.modules():
            if bf16 and type(layer) in (nn.Conv2d, nn.Linear):  # once, not in every batch
                layer.bfloat16()
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
        return backbone.to(self.device)

    def _noise(self) -> np.ndarray:
        return np.random.default_rng(0).integers(0, 256, (1, self.size, self.size, 3), np.uint8)

    def _mixes_pictures(self) -> bool:
        """Whether a picture's features depend on the rest of its batch, as in a batch norm."""
        noise = self._noise()
        batches = (np.concatenate([noise, other]) for other in (noise, noise // 4))
        first, second = (self.encode(batch, fill_batches=False)[0] for batch in batches)
        return not np.array_equal(first, second, equal_nan=True)

    def _encode_noise(self) -> np.ndarray:
        """Encodes one picture of noise, to learn the shape of the output and to fail early."""
        try:
            with needing_memory(
                "Close other programs, or give a smaller --encoder or --image-size."
            ):
                return self.encode(self._noise(), fill_batches=False)
        except (RuntimeError, AssertionError) as error:  # timm asserts its sizes
            seen = self.tiles.pixels if self.tiles else self.size
            raise CaptioningError(
                f"--encoder {self.name} fails on a picture of {seen} pixels a side "
                f"({str(error).splitlines()[0]}). Give the --image-size that it was made for."
            ) from error


def build_encoder(
    settings: EncoderSettings, device: torch.device, precision: devices.Precision
) -> Encoder:
    name, size, weights = settings.encoder, settings.image_size, settings.encoder_weights
    tiles = Tiles(settings.tiles, settings.grid, size) if settings.tiles and settings.grid else None
    return Encoder(name, size, weights, device, settings.grid, precision, tiles)


def pooled(maps: Tensor, side: int) -> Tensor:
    """Adaptive average pooling of (B, D, rows, columns) to `side` rows and columns.

    Where `side` does not divide the map evenly, MPS and ONNX lack this operation, so it is written
    as two matrix products.
    """
    maps = maps.contiguous()  # on MPS, pooling a strided view such as a ViT's gives wrong values
    if not any(length % side for length in maps.shape[2:]):
        return F.adaptive_avg_pool2d(maps, side)
    down, across = (
        _windows(int(length), side).to(maps.dtype).to(maps.device) for length in maps.shape[2:]
    )
    return down @ maps @ across.T


def _windows(length: int, side: int) -> Tensor:
    """(side, length): row i averages from floor(i length / side) to ceil((i + 1) length / side)."""
    weights = np.zeros((side, length))
    for i, row in enumerate(weights):
        start, end = i * length // side, -(-(i + 1) * length // side)
        row[start:end] = 1 / (end - start)
    return torch.from_numpy(weights)


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _digest(backbone: Backbone) -> str:
    """A hash of the weights that is the same on every machine.

    Resized position embeddings are left out, since each kind of processor rounds them differently.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(backbone.state_dict().items()):
        if not (backbone.resizes_positions and re.search("pos_embed|rel(ative)?_pos", name)):
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]

"""Cells that each see one part of the picture alone, and the boxes that cells stand for.

A cell of a CNN or a ViT has seen most of the picture. A tile is cut out before it is encoded, so
its cell depends on no pixel outside it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captioning.system.devices import full_precision

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the picture
REACH = 2.5  # of bicubic resizing, in pixels of the smaller of the two pictures
PHOTO_SIDE = 224  # the least that a photograph is taken to have, where its size is not known


@dataclass(frozen=True)
class Tiles:
    """Overlapping squares on a lattice, spread evenly from edge to edge."""

    sides: tuple[float, ...]  # as shares of the picture's side; they take turns along each row
    count: int  # rows, and columns
    pixels: int  # a side, to which each tile is resized

    @property
    def picture_size(self) -> int:
        """Pixels a side of the picture that they are cut from."""
        return 2 * self.pixels

    @property
    def name(self) -> str:
        return f"tiles{self.count}-" + "-".join(map(str, self.sides))

    def corners(self) -> np.ndarray:
        """(rows, columns, 4): each tile's left, top, right and bottom, in pixels."""
        row, column = np.indices((self.count, self.count))
        turn = (row + column) % len(self.sides)
        side = np.ceil(np.array(self.sides)[turn] * self.picture_size)
        along = np.linspace(0, 1, self.count)
        left, top = (np.round(along[n] * (self.picture_size - side)) for n in (column, row))
        return np.stack([left, top, left + side, top + side], -1).astype(int)

    def boxes(self, photo_size: tuple[int, int] = (PHOTO_SIDE, PHOTO_SIDE)) -> np.ndarray:
        """(rows, columns, 4), in shares: each tile, and what resizing the photograph mixes in."""
        margin = REACH / np.minimum(photo_size, min(self.picture_size, PHOTO_SIDE))
        return (self.corners() / self.picture_size + np.concatenate([-margin, margin])).clip(0, 1)

    def encode(self, embed: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """(B, 3, S, S) -> (B, D, rows, columns). `embed` gets all the tiles as one batch."""
        with full_precision(images):
            tiles = [
                _resizing(bottom - top, self.pixels).to(images)
                @ images[..., top:bottom, left:right]
                @ _resizing(right - left, self.pixels).to(images).T
                for left, top, right, bottom in self.corners().reshape(-1, 4).tolist()
            ]
        cells = embed(torch.stack(tiles, dim=1).flatten(0, 1))
        return cells.unflatten(0, (len(images), self.count, self.count)).permute(0, 3, 1, 2)


def _resizing(before: int, after: int) -> Tensor:
    """Antialiased bilinear resizing as a matrix (after, before): on MPS it has no backward pass."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return torch.tensor(np.asarray(identity.resize((before, after), Image.Resampling.BILINEAR)))


def grid_boxes(rows: int, columns: int) -> np.ndarray:
    """(rows, columns, 4): the picture divided evenly."""
    row, column = np.indices((rows, columns))
    return np.stack([column / columns, row / rows, (column + 1) / columns, (row + 1) / rows], -1)


def grey_outside(picture: Image.Image, region: Box) -> Image.Image:
    """Keeps the pixels whose centres are in `region`."""
    left, top, right, bottom = np.multiply(region, picture.size * 2).round().astype(int).tolist()
    grey = Image.new("RGB", picture.size, (128, 128, 128))
    grey.paste(picture.crop((left, top, right, bottom)), (left, top))
    return grey


def areas(boxes: np.ndarray) -> np.ndarray:
    """(..., 4) -> (...), as shares of the picture."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)


def overlaps(boxes: np.ndarray, region: Box) -> np.ndarray:
    """(..., 4) -> (...): the area that each box shares with `region`."""
    return areas(boxes.clip(region[:2] * 2, region[2:] * 2))


def pixel_spans(boxes: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """(..., 4) -> two of (..., side): the pixel rows, and columns, whose centres are in the box."""
    centres = (np.arange(side) + 0.5) / side
    left, top, right, bottom = np.moveaxis(boxes, -1, 0)[..., None]
    return (top <= centres) & (centres < bottom), (left <= centres) & (centres < right)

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
REACH = 2.5  # how far bicubic resizing mixes pixels, in pixels of the smaller picture
PHOTO_SIDE = 224  # the side that is assumed for a photograph whose size is not known


@dataclass(frozen=True)
class Tiles:
    """Overlapping squares on a lattice, spread evenly from edge to edge."""

    sides: tuple[float, ...]  # as shares of the picture's side; the sizes alternate along each row
    count: int  # of rows, and also of columns
    pixels: int  # the side to which each tile is resized

    @property
    def picture_size(self) -> int:
        """The side, in pixels, of the picture that the tiles are cut from."""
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
        """(rows, columns, 4): the box that each tile depends on, as shares of the photograph.

        It is the tile plus a thin margin, because resizing mixes in neighbouring pixels.
        """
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
    """A matrix (after, before) that does antialiased bilinear resizing along one axis.

    torch's own antialiased resizing has no backward pass on MPS.
    """
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return torch.tensor(np.asarray(identity.resize((before, after), Image.Resampling.BILINEAR)))


def grid_boxes(rows: int, columns: int) -> np.ndarray:
    """(rows, columns, 4): the picture divided evenly."""
    row, column = np.indices((rows, columns))
    return np.stack([column / columns, row / rows, (column + 1) / columns, (row + 1) / rows], -1)


def grey_outside(picture: Image.Image, region: Box) -> Image.Image:
    """Returns the picture with every pixel whose centre is outside `region` made grey."""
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

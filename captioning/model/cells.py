"""From the encoder's features to the cells that the decoder attends over."""

import torch
from torch import Tensor, nn

from captioning.encoders.encoder import Grid
from captioning.model.layers import Dropout
from captioning.model.products import Linear
from captioning.system.devices import for_products


class Cells(nn.Module):
    """Evens the features out in their encoder's way, projects them, and adds where each lies."""

    places: Tensor

    def __init__(self, grid: Grid, width: int, dropout: float, gain: float) -> None:
        super().__init__()
        self.normalise = grid.normalise
        self.dropout = Dropout(dropout)
        self.project = Linear(grid.depth, width)
        self.norm = nn.LayerNorm(width)
        self.place = nn.Linear(2, width, bias=False)
        lines = (torch.linspace(-1, 1, side) for side in (grid.rows, grid.columns))
        self.register_buffer("places", torch.cartesian_prod(*lines))  # (L, 2)
        self.norm.weight.data *= gain
        self.place.weight.data *= gain

    def forward(self, features: Tensor) -> Tensor:
        """(B, L, D) -> (B, L, width). A CPU goes image by image, which keeps it in its cache."""
        blocks = features.split(1 if features.is_cpu else len(features))
        projected = self.project(torch.cat([self._evened(block) for block in blocks]))
        return self.norm(projected.to(self.places.dtype)) + self.place(self.places)

    def _evened(self, features: Tensor) -> Tensor:
        even = self.dropout(self.normalise(features.to(self.places.dtype)))
        # Uncentred, the part that all cells share swamps the updates, and learning is far slower.
        return for_products(even - even.mean(-1, keepdim=True))


class RawCells(nn.Module):
    """The features as they are, as in the paper."""

    like: Tensor

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.register_buffer("like", torch.zeros(()), persistent=False)  # has the weights' type

    def forward(self, features: Tensor) -> Tensor:
        return self.dropout(features.to(self.like.dtype))

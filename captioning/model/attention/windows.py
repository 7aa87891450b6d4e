"""Which cells may be looked at (Luong et al. 2015), on a grid.

A window is a log-weight that is added to the scores before the softmax. Luong et al. multiply after
the softmax, which leaves no distribution for hard attention to sample from.
"""

import torch
from torch import Tensor, nn

from captioning.system import plugins

OUTSIDE = -1e4  # acts as -inf in a softmax, but gives no NaN when multiplied by zero


class Window(nn.Module):
    """Maps a query (B, N, H) and each word's position (B, N) to a term of the logits (B, N, L)."""

    uses: tuple[str, ...] = ("window_radius",)
    cells: Tensor  # (L, 2), each cell's row and column
    sides: Tensor  # (2,), the rows and columns

    def __init__(self, query_size: int, rows: int, columns: int, radius: float) -> None:
        super().__init__()
        self.radius = radius * max(rows, columns)  # D, in cells
        cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        self.register_buffer("cells", cells.float(), persistent=False)
        self.register_buffer("sides", torch.tensor([rows, columns]).float(), persistent=False)


class Global(Window):
    """Every cell."""

    uses = ()

    def forward(self, query: Tensor, position: Tensor) -> Tensor:
        return query.new_zeros(())


class LocalM(Window):
    """The cells within D rows and columns of a centre that moves with the word's position.

    The centre snakes through a 3x3 lattice from the top left, a stop per word, and starts again
    after nine. It cannot use the caption's length, which decoding does not know.
    """

    def forward(self, query: Tensor, position: Tensor) -> Tensor:
        row, column = position % 9 // 3, position % 3
        stop = torch.stack([row, torch.where(row == 1, 2 - column, column)], dim=-1)
        centre = ((stop + 0.5) * self.sides / 3).floor()  # (B, N, 2)
        distance = (self.cells - centre[..., None, :]).abs().amax(-1)
        return OUTSIDE * (distance > self.radius)


class LocalP(Window):
    """A Gaussian with ``sigma = D / 2`` around ``p = (S - 1) sigmoid(V tanh(W h))``.

    It is not cut off at D, since an edge passes no gradient to the centre.
    """

    def __init__(self, query_size: int, rows: int, columns: int, radius: float) -> None:
        super().__init__(query_size, rows, columns, radius)
        self.predict = nn.Sequential(
            nn.Linear(query_size, query_size), nn.Tanh(), nn.Linear(query_size, 2), nn.Sigmoid()
        )

    def forward(self, query: Tensor, position: Tensor) -> Tensor:
        centre = (self.sides - 1) * self.predict(query)  # (B, N, 2)
        squared_distance = (self.cells - centre[..., None, :]).square().sum(-1)
        return -squared_distance / (2 * (self.radius / 2) ** 2)


WINDOWS: dict[str, type[Window]] = {"global": Global, "local-m": LocalM, "local-p": LocalP}


def find_window(name: str) -> type[Window]:
    return plugins.find("--window", name, WINDOWS, Window)

"""Which cells may be looked at (Luong et al. 2015), on a square grid.

A window is a logarithm that is added to the scores. Luong et al. multiply after the softmax,
which leaves no distribution for hard attention to sample from.
"""

import torch
from torch import Tensor, nn

OUTSIDE = -1e4  # as good as -inf after a softmax, and zero when multiplied by zero


class Window(nn.Module):
    """Maps a query (B, N, H) and the word's position to what is added to the logits."""

    cells: Tensor

    def __init__(self, query_size: int, side: int, radius: float) -> None:
        super().__init__()
        self.side, self.radius = side, radius * side  # D, in cells
        line = torch.arange(side, dtype=torch.float32)
        self.register_buffer("cells", torch.cartesian_prod(line, line), persistent=False)  # (L, 2)


class Global(Window):
    """Every cell."""

    def forward(self, query: Tensor, t: int) -> Tensor:
        return query.new_zeros(())


class LocalM(Window):
    """The cells within D rows and columns of a centre that moves with the word's position.

    The centre snakes through a 3x3 lattice from the top left, a stop per word, and starts again
    after nine. It cannot use the caption's length, which decoding does not know.
    """

    def forward(self, query: Tensor, t: int) -> Tensor:
        row, column = divmod(t % 9, 3)
        column = 2 - column if row % 2 else column
        y, x = (int((stop + 0.5) * self.side / 3) for stop in (row, column))
        distance = torch.maximum((self.cells[:, 0] - y).abs(), (self.cells[:, 1] - x).abs())
        return OUTSIDE * (distance > self.radius)


class LocalP(Window):
    """A Gaussian with ``sigma = D / 2`` around ``p = (S - 1) sigmoid(V tanh(W h))``.

    It is not cut off at D, since an edge passes no gradient to the centre.
    """

    def __init__(self, query_size: int, side: int, radius: float) -> None:
        super().__init__(query_size, side, radius)
        self.predict = nn.Sequential(
            nn.Linear(query_size, query_size), nn.Tanh(), nn.Linear(query_size, 2), nn.Sigmoid()
        )

    def forward(self, query: Tensor, t: int) -> Tensor:
        centre = (self.side - 1) * self.predict(query)  # (B, N, 2)
        squared_distance = (self.cells - centre[..., None, :]).square().sum(-1)
        return -squared_distance / (2 * (self.radius / 2) ** 2)


WINDOWS: dict[str, type[Window]] = {"global": Global, "local-m": LocalM, "local-p": LocalP}

"""What is taken from an attention distribution. The caller chooses; there are no parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Pick:
    weights: Tensor  # (B, N, L)
    cell: Tensor | None = None  # (B, N), where the weights are one-hot

    def read(self, values: Tensor) -> Tensor:
        """(B, L, D) -> (B, N, D)."""
        if self.cell is None:
            return self.weights @ values
        return values.gather(1, self.cell[..., None].expand(-1, -1, values.shape[-1]))


Readout = Callable[[Tensor], Pick]  # from log-probabilities (B, N, L)


def expected(log_alpha: Tensor) -> Pick:
    """Soft attention: ``sum_i alpha_i a_i``."""
    return Pick(log_alpha.exp())


def argmax(log_alpha: Tensor) -> Pick:
    """The likeliest cell."""
    return one_cell(log_alpha.argmax(-1), log_alpha)


def sample(log_alpha: Tensor) -> Pick:
    """Hard attention: ``a_s`` with ``s ~ alpha``, by inverting the cumulative distribution."""
    cumulative = log_alpha.detach().exp().cumsum(-1)
    level = (1 - torch.rand_like(cumulative[..., :1])) * cumulative[..., -1:]
    return one_cell((cumulative < level).sum(-1), log_alpha)


def straight_through(log_alpha: Tensor, temperature: float) -> Pick:
    """A sampled cell going forward, and a relaxed sample's gradient (Jang et al. 2017)."""
    return Pick(F.gumbel_softmax(log_alpha, temperature, hard=True))


def one_cell(cell: Tensor, like: Tensor) -> Pick:
    return Pick(torch.zeros_like(like).scatter_(-1, cell[..., None], 1.0), cell)


READOUTS: dict[str, Readout] = {"expected": expected, "argmax": argmax, "sample": sample}

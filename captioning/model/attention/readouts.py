"""Read-outs: how the cells are read, given the attention distribution.

A read-out has no parameters, so the caller can choose one for each pass. Soft and hard attention
are the same model under different read-outs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from captioning.system import plugins


@dataclass(frozen=True)
class Pick:
    """What a read-out chose: a weighted mean of the cells, or one cell."""

    weights: Tensor  # (B, N, L)
    log_prob: Tensor  # (B, N), of the cell that was picked; zero for a mixture
    cell: Tensor | None = None  # (B, N), where the weights are one-hot

    @classmethod
    def mixture(cls, weights: Tensor) -> "Pick":
        """A weighted mean of the cells."""
        return cls(weights, weights.new_zeros(weights.shape[:-1]))

    @classmethod
    def one_cell(cls, cell: Tensor, log_alpha: Tensor) -> "Pick":
        """The single `cell` (B, N), which was picked from the distribution `log_alpha`."""
        weights = torch.zeros_like(log_alpha).scatter_(-1, cell[..., None], 1.0)
        return cls(weights, log_alpha.gather(-1, cell[..., None])[..., 0], cell)

    def read(self, values: Tensor) -> Tensor:
        """(B, L, D) -> (B, N, D)."""
        if self.cell is None:
            return self.weights @ values
        return values.gather(1, self.cell[..., None].expand(-1, -1, values.shape[-1]))


class Readout:
    """Maps log-probabilities (B, N, L), and each word's position (B, N), to a `Pick`."""

    # If true, the weights average the cells' predictions p(word | cell), and not their features.
    mixes_words = False

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        raise NotImplementedError


class Expected(Readout):
    """Soft attention: ``sum_i alpha_i a_i``."""

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        return Pick.mixture(log_alpha.exp())


class Marginal(Expected):
    """``p(word) = sum_i alpha_i p(word | i)``: what `vimco` and `exact` train. See `Votes.step`."""

    mixes_words = True


class Argmax(Readout):
    """The likeliest cell."""

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        return Pick.one_cell(log_alpha.argmax(-1), log_alpha)


class Sample(Readout):
    """Hard attention: ``a_s`` with ``s ~ alpha``."""

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        return Pick.one_cell(draw(log_alpha, 1)[..., 0], log_alpha)


@dataclass(frozen=True)
class StraightThrough(Readout):
    """Reads one sampled cell, but has the gradient of a relaxed sample (Jang et al. 2017)."""

    temperature: float

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        weights = F.gumbel_softmax(log_alpha, self.temperature, hard=True)
        return Pick(weights, (weights.detach() * log_alpha).sum(-1))


class GivenMaps(Readout):
    """Reads the given weights for the first T words, and uses `otherwise` for any later ones.

    If the model has a sentinel and the weights have no entry for it, it gets 1 less their sum.
    """

    def __init__(self, weights: Tensor, otherwise: Readout) -> None:
        self.weights = weights  # (B or 1, T, L)
        self.otherwise, self.mixes_words = otherwise, otherwise.mixes_words

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        given, count = self.weights.to(log_alpha), self.weights.shape[1]
        if given.shape[-1] < log_alpha.shape[-1]:
            given = torch.cat([given, (1 - given.sum(-1, keepdim=True)).clamp(min=0)], dim=-1)
        given = given.take_along_dim(position.clamp(max=count - 1)[..., None], dim=1)
        own = self.otherwise(log_alpha, position)
        weights = given.where((position < count)[..., None], own.weights)
        return Pick(weights, own.log_prob.where(position >= count, 0))


def draw(log_alpha: Tensor, count: int) -> Tensor:
    """(..., L) -> (..., count) independent cells, by inverting the cumulative distribution."""
    cumulative = log_alpha.detach().exp().cumsum(-1)
    uniform = torch.rand_like(cumulative[..., :1].expand(*log_alpha.shape[:-1], count))
    cells = torch.searchsorted(cumulative, (1 - uniform) * cumulative[..., -1:])
    return cells.clamp(max=log_alpha.shape[-1] - 1)  # a NaN is left for the loss to report


def draw_shared(log_alpha: Tensor, count: int) -> Tensor:
    """(B, M, L) -> (B, M, count), by the Gumbel-max trick, with one noise for each image.

    Each word's cells are still independent draws from its own distribution. Words with similar
    distributions tend to draw the same cells, which lowers the variance of the gradient.
    """
    noise = -log_alpha.new_empty(len(log_alpha), 1, count, log_alpha.shape[-1]).exponential_().log()
    return (log_alpha.detach()[:, :, None] + noise).argmax(-1)


READOUTS: dict[str, type[Readout]] = {
    "expected": Expected,
    "argmax": Argmax,
    "sample": Sample,
    "marginal": Marginal,
}


def find_readout(name: str) -> Readout:
    return plugins.find("--readout", name, READOUTS, Readout)()

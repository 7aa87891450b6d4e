"""How the gradient reaches the choice of cell.

The path estimators serve every decoder. They sample a path of cells s through each caption, and
raise ``E_s[log p(y | s)]``, a lower bound on ``log p(y)``, whose gradient is

    E_s[ grad log p(y | s)  +  sum_t advantage_t * grad log p(s_t) ]

The per-cell estimators, `Exact` and `Vimco`, need `votes`: there a cell affects one word alone, and
one pass gives p(word | cell) for all cells.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import LossSettings
from captioning.model.attention.readouts import Pick, Readout, Sample, StraightThrough
from captioning.model.decoder import Decoder
from captioning.model.teacher_forcing import Trace
from captioning.model.votes import CellLogProbs, Votes
from captioning.system import distributed, plugins


@dataclass(frozen=True)
class Forcing:
    """A decoder, some images and their captions. The estimator chooses what is read."""

    decoder: Decoder
    features: Tensor  # (B, L, D)
    tokens: Tensor  # (B, N, T) on the CPU, ending in the end token, and padded

    def trace(self, readout: Readout, copies: int = 1) -> Trace:
        """Each caption is run `copies` times, in adjacent slots, under one dropout mask."""
        return self.decoder(self.features, self.tokens, readout, copies)

    def cell_log_probs(self, draws: int = 0, shared_draws: bool = False) -> CellLogProbs:
        """p(word | cell) for every word and cell; with `shared_draws`, for the drawn cells."""
        if not isinstance(self.decoder, Votes) or self.decoder.has_own_step():
            raise TypeError("This needs the votes decoder. Set needs_votes on the estimator.")
        return self.decoder.cell_log_probs(self.features, self.tokens, draws, None, shared_draws)


class Estimate(NamedTuple):
    """The gradient of ``trace.log_prob + choice`` estimates that of the words' likelihood."""

    trace: Trace  # (B, N x copies, T)
    choice: Tensor | float = 0.0  # the same shape: advantage x log p(cell), whose value is unused
    logged: Mapping[str, Tensor] = MappingProxyType({})  # the same shape, averaged for the log


class Estimator(nn.Module):
    """Maps a `Forcing` to an `Estimate`. Its parameters are trained, and its buffers saved."""

    uses: tuple[str, ...] = (
        "samples",
        "reinforce_weight",
        "discount",
        "temperature",
        "shared_draws",
    )
    defaults: ClassVar[dict[str, float]] = {}  # its own values for hard attention's settings
    least_samples = 1
    needs_votes = False  # whether it calls `cell_log_probs`

    def __init__(self, settings: LossSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, forcing: Forcing) -> Estimate:
        raise NotImplementedError


class Gumbel(Estimator):
    """Straight-through Gumbel-softmax: no REINFORCE, little noise, and a bias."""

    uses = ("samples", "temperature")

    def forward(self, forcing: Forcing) -> Estimate:
        readout = StraightThrough(self.settings.temperature)
        return Estimate(forcing.trace(readout, self.settings.samples))


class Reinforce(Estimator):
    """No baseline: every cell earns its whole caption's log-likelihood (Williams 1992)."""

    uses: tuple[str, ...] = ("samples", "reinforce_weight")

    def forward(self, forcing: Forcing) -> Estimate:
        trace = forcing.trace(Sample(), self.settings.samples)
        return self.reinforce(trace, *self.reward_and_baseline(trace))

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        """Both broadcast to (B, N, T)."""
        return trace.log_prob.sum(-1, keepdim=True), trace.log_prob.new_zeros(())

    def reinforce(self, trace: Trace, reward: Tensor, baseline: Tensor) -> Estimate:
        advantage = (reward - baseline).detach() * trace.mask
        logged = {
            "baseline": baseline.detach() * trace.mask,
            "advantage_mean": advantage,
            "advantage_square": advantage.square(),
        }
        return Estimate(trace, self.settings.reinforce_weight * advantage * trace.log_pick, logged)

    def to_go(self, log_prob: Tensor) -> Tensor:
        """``sum_{u >= t} discount^(u - t) log p(y_u)``: a cell cannot change earlier words."""
        position = torch.arange(log_prob.shape[-1], device=log_prob.device)
        delay = (position[:, None] - position).to(log_prob.dtype)  # [u, t]
        return (log_prob[..., None] * (self.settings.discount ** delay.abs()).tril()).sum(-2)


class MovingAverage(Reinforce):
    """The paper's baseline, one number for a word: ``b <- 0.9 b + 0.1 mean_t log p(y_t | s)``.

    As in the authors' code, a caption of T words is held against ``T b``. The constants are smaller
    than theirs, which suits little data. `--preset paper` has the authors' own.
    """

    defaults: ClassVar = {"reinforce_weight": 0.1, "entropy_weight": 0.002, "expected_share": 0.5}
    baseline: Tensor

    def __init__(self, settings: LossSettings) -> None:
        super().__init__(settings)
        self.register_buffer("baseline", torch.zeros(()))

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        reward, words = trace.log_prob.sum(-1, keepdim=True), trace.mask.sum(-1, keepdim=True)
        before = self.baseline.clone()  # one that had seen this batch would bias the gradient
        rewards, count = distributed.total(torch.stack([reward.detach().sum(), words.sum()]))
        self.baseline.lerp_(rewards / count, 0.1)
        return reward, words * before


class LeaveOneOut(Reinforce):
    """Each run of a caption is held against the mean of its other runs (Kool et al. 2019)."""

    uses = (*Reinforce.uses, "discount")
    defaults: ClassVar = {"samples": 2}
    least_samples = 2

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        reward = self.to_go(trace.log_prob.detach())
        runs = reward.unflatten(1, (-1, self.settings.samples))
        others = (runs.sum(2, keepdim=True) - runs) / (self.settings.samples - 1)
        return reward, others.flatten(1, 2)


class SoftBaseline(Reinforce):
    """The baseline is a pass on the expected context (Deng et al. 2018).

    That pass shares the samples' dropout masks, and is not trained.
    """

    uses = LeaveOneOut.uses

    def forward(self, forcing: Forcing) -> Estimate:
        copies = self.settings.samples + 1
        both = forcing.trace(_FirstIsSoft(copies), copies)
        trace = Trace(*(x.unflatten(1, (-1, copies))[:, :, 1:].flatten(1, 2) for x in both))
        soft = both.log_prob[:, ::copies].repeat_interleave(copies - 1, dim=1)
        return self.reinforce(trace, self.to_go(trace.log_prob), self.to_go(soft))


@dataclass(frozen=True)
class _FirstIsSoft(Sample):
    copies: int

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        pick = super().__call__(log_alpha, position)
        pick.weights[:, :: self.copies] = log_alpha[:, :: self.copies].detach().exp()
        return Pick(pick.weights, pick.log_prob)


class Exact(Estimator):
    """``log p(word) = log sum_i alpha_i p(word | i)``. Nothing is drawn, so nothing varies."""

    uses = ()
    needs_votes = True

    def forward(self, forcing: Forcing) -> Estimate:
        table = forcing.cell_log_probs()
        log_prob = (table.log_alpha + table.log_prob).logsumexp(-1)
        smoothed = (table.log_alpha.detach().exp() * table.mean_log_prob).sum(-1)
        return Estimate(table.as_trace(log_prob, smoothed))


class Vimco(Estimator):
    """REINFORCE on ``F = log mean_k p(word | s_k)``, for K cells drawn (Mnih and Rezende 2016).

    F is the paper's bound at K = 1, and rises to ``log p(word)`` as K grows. A cell's baseline is
    F with that cell's log-probability replaced by the mean of the others'.
    """

    uses = ("samples", "reinforce_weight", "shared_draws")
    defaults: ClassVar = {"samples": 16}
    least_samples = 2
    needs_votes = True

    def forward(self, forcing: Forcing) -> Estimate:
        count = self.settings.samples
        table = forcing.cell_log_probs(count, self.settings.shared_draws)
        cells = table.drawn  # (B, N, T, K)
        f = table.log_prob.gather(-1, cells)
        bound = f.logsumexp(-1) - math.log(count)
        baseline = _without_each(f.detach()) - math.log(count)
        advantage = (bound.detach()[..., None] - baseline) * table.mask[..., None]
        choice = (advantage * table.log_alpha.gather(-1, cells)).sum(-1)
        logged = {
            "baseline": baseline.mean(-1) * table.mask,
            "advantage_mean": advantage.mean(-1),
            "advantage_square": advantage.square().mean(-1),
        }
        trace = table.as_trace(bound, table.mean_log_prob.gather(-1, cells).mean(-1))
        return Estimate(trace, self.settings.reinforce_weight * choice, logged)


def _without_each(f: Tensor) -> Tensor:
    """``logsumexp(f)`` with entry k replaced by the mean of the others, for each k."""
    top = f.amax(-1, keepdim=True)
    odds = (f - top).clamp(min=-80).exp()
    before = F.pad(odds.cumsum(-1), (1, -1))  # no subtraction: one entry may be all of the sum
    after = F.pad(odds.flip(-1).cumsum(-1), (1, -1)).flip(-1)
    stand_in = (f.sum(-1, keepdim=True) - f) / (f.shape[-1] - 1)
    return torch.logaddexp((before + after).log() + top, stand_in)


ESTIMATORS: dict[str, type[Estimator]] = {
    "vimco": Vimco,
    "exact": Exact,
    "leave-one-out": LeaveOneOut,
    "soft-baseline": SoftBaseline,
    "paper": MovingAverage,
    "reinforce": Reinforce,
    "gumbel": Gumbel,
}


def find_estimator(name: str) -> type[Estimator]:
    return plugins.find("--estimator", name, ESTIMATORS, Estimator)

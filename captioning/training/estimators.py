"""Gradient estimators for hard attention, whose choice of cell has no derivative.

The path estimators work with every decoder. They sample a path of cells s, one for each word, and
maximise ``E_s[log p(y | s)]``, a lower bound on ``log p(y)``. Its gradient is

    E_s[ grad log p(y | s)  +  sum_t advantage_t * grad log p(s_t) ]

The per-cell estimators, `Exact` and `Vimco`, need a decoder that gives p(word | cell) for every
cell. `votes` can do so in one pass, because there a cell affects only one word.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import Settings
from captioning.model.attention.readouts import Pick, Readout, Sample, StraightThrough
from captioning.model.decoder import CellLogProbs, Decoder
from captioning.model.teacher_forcing import Trace
from captioning.system import distributed, plugins
from captioning.system.errors import CaptioningError


@dataclass(frozen=True)
class Forcing:
    """A decoder with a batch, ready for teacher forcing. The estimator chooses the read-out."""

    decoder: Decoder
    features: Tensor  # (B, L, D)
    tokens: Tensor  # (B, N, T) on the CPU, with end tokens and padding

    def trace(self, readout: Readout, copies: int = 1) -> Trace:
        """Runs each caption `copies` times, with one dropout mask. Returns (B, N x copies, T)."""
        return self.decoder(self.features, self.tokens, readout, copies)

    def cell_log_probs(self, draws: int = 0, shared_draws: bool = False) -> CellLogProbs:
        """Returns p(word | cell) for every word and cell, and samples `draws` cells a word."""
        if not self.decoder.gives_cell_log_probs():
            raise CaptioningError(
                f"The estimator needs p(word | cell) for every cell, which "
                f"{type(self.decoder).__name__} does not give. Set needs_votes = True in the "
                "estimator's class, and train it with --decoder votes."
            )
        return self.decoder.cell_log_probs(self.features, self.tokens, draws, None, shared_draws)


class Estimate(NamedTuple):
    """What an estimator returns. Training maximises ``trace.log_prob + choice``."""

    trace: Trace  # (B, N x samples, T)
    choice: Tensor | float = 0.0  # of that shape, such as advantage x log p(cell)
    # Values to log. One of the trace's shape is averaged over the real tokens. Any other is logged
    # as its own mean, so a single number is logged as it is.
    logged: Mapping[str, Tensor | float] = MappingProxyType({})
    loss: Tensor | None = None  # a sum over the tokens, to train the estimator's own parameters


class Estimator(nn.Module):
    """Maps a `Forcing` to an `Estimate`. Its parameters are trained, and its buffers saved."""

    # The settings that make a difference to it. A user who gives another of these is warned.
    uses: tuple[str, ...] = (
        "samples",
        "reinforce_weight",
        "discount",
        "temperature",
        "shared_draws",
    )
    defaults: ClassVar[dict[str, float]] = {}  # its own defaults for hard attention's settings
    least_samples = 1
    needs_votes = False  # whether it calls `cell_log_probs`

    def __init__(self, settings: Settings) -> None:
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
    """REINFORCE with no baseline (Williams 1992). A cell's reward is its caption's likelihood."""

    uses: tuple[str, ...] = ("samples", "reinforce_weight")

    def forward(self, forcing: Forcing) -> Estimate:
        trace = forcing.trace(Sample(), self.settings.samples)
        return self.reinforce(trace, *self.reward_and_baseline(trace))

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        """Returns each sampled cell's reward and its baseline. Both must broadcast to (B, N, T)."""
        return trace.log_prob.sum(-1, keepdim=True), trace.log_prob.new_zeros(())

    def reinforce(self, trace: Trace, reward: Tensor, baseline: Tensor) -> Estimate:
        """Weighs each sampled cell's log-probability by its advantage, reward - baseline."""
        advantage = (reward - baseline).detach() * trace.mask
        logged = {
            "baseline": baseline.detach() * trace.mask,
            "advantage_mean": advantage,
            "advantage_square": advantage.square(),
        }
        return Estimate(trace, self.settings.reinforce_weight * advantage * trace.log_pick, logged)

    def to_go(self, log_prob: Tensor) -> Tensor:
        """The reward to go, ``sum_{u >= t} discount^(u - t) log p(y_u)``.

        A cell cannot change earlier words, so leaving them out of its reward removes only noise.
        """
        position = torch.arange(log_prob.shape[-1], device=log_prob.device)
        delay = (position[:, None] - position).to(log_prob.dtype)  # [u, t]
        return (log_prob[..., None] * (self.settings.discount ** delay.abs()).tril()).sum(-2)


class MovingAverage(Reinforce):
    """The paper's baseline: a moving average, ``b <- 0.9 b + 0.1 mean_t log p(y_t | s)``.

    As in the authors' code, the baseline for a caption of T words is ``T b``. The default weights
    are smaller than theirs, which suits small data sets. `--preset paper` has the authors' own.
    """

    defaults: ClassVar = {"reinforce_weight": 0.1, "entropy_weight": 0.002, "expected_share": 0.5}
    baseline: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.register_buffer("baseline", torch.zeros(()))

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        reward, words = trace.log_prob.sum(-1, keepdim=True), trace.mask.sum(-1, keepdim=True)
        before = self.baseline.clone()  # updating it with this batch first would add a bias
        rewards, count = distributed.total(torch.stack([reward.detach().sum(), words.sum()]))
        self.baseline.lerp_(rewards / count, 0.1)
        return reward, words * before


class LeaveOneOut(Reinforce):
    """A sample's baseline is the mean reward of the caption's other samples (Kool et al. 2019)."""

    uses = (*Reinforce.uses, "discount")
    defaults: ClassVar = {"samples": 2}
    least_samples = 2

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        reward = self.to_go(trace.log_prob.detach())
        runs = reward.unflatten(1, (-1, self.settings.samples))
        others = (runs.sum(2, keepdim=True) - runs) / (self.settings.samples - 1)
        return reward, others.flatten(1, 2)


class LearnedBaseline(Reinforce):
    """The baseline is predicted from the decoder's state by a small network (Mnih et al. 2014).

    The network is fitted to the rewards by least squares. It predicts the mean reward of the words
    still to come, so that it need not know how many there are. The state is detached, and is taken
    before the word's cell is read, so the baseline adds no bias.
    """

    uses = LeaveOneOut.uses

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        width = settings.hidden_size
        self.network = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, forcing: Forcing) -> Estimate:
        trace = forcing.trace(Sample(), self.settings.samples)
        if trace.hidden is None:
            raise CaptioningError(
                f"--estimator learned-baseline needs the decoder's state, which "
                f"{type(forcing.decoder).__name__} does not offer. Return it from step, as "
                "attention._replace(hidden=state), or choose --estimator leave-one-out."
            )
        reward = self.to_go(trace.log_prob.detach())  # (B, N, T)
        words_to_go = self.to_go(trace.mask.to(reward.dtype)).clamp(min=1)
        predicted = self.network(trace.hidden.detach())[..., 0].to(reward.dtype)
        squared_error = (predicted - reward / words_to_go).square() * trace.mask
        estimate = self.reinforce(trace, reward, predicted * words_to_go)
        return estimate._replace(loss=squared_error.sum() / 2)


class SoftBaseline(Reinforce):
    """The baseline is the reward of one more pass, with soft attention (Deng et al. 2018).

    That pass shares the samples' dropout masks, and is not trained.
    """

    uses = LeaveOneOut.uses

    def forward(self, forcing: Forcing) -> Estimate:
        runs = self.settings.samples + 1
        both = forcing.trace(_FirstIsSoft(runs), runs)
        sampled = both.map(lambda x: x.unflatten(1, (-1, runs))[:, :, 1:].flatten(1, 2))
        soft = both.log_prob[:, ::runs].repeat_interleave(runs - 1, dim=1)
        return self.reinforce(sampled, self.to_go(sampled.log_prob), self.to_go(soft))


@dataclass(frozen=True)
class _FirstIsSoft(Sample):
    """Reads the weighted mean in the first of each caption's `runs`, and samples in the others."""

    runs: int

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        pick = super().__call__(log_alpha, position)
        pick.weights[:, :: self.runs] = log_alpha[:, :: self.runs].detach().exp()
        return Pick(pick.weights, pick.log_prob)


class Exact(Estimator):
    """``log p(word) = log sum_i alpha_i p(word | i)``. It samples nothing, so has no variance."""

    uses = ()
    needs_votes = True

    def forward(self, forcing: Forcing) -> Estimate:
        table = forcing.cell_log_probs()
        log_prob = (table.log_alpha + table.log_prob).logsumexp(-1)
        smoothed = (table.log_alpha.detach().exp() * table.mean_log_prob).sum(-1)
        return Estimate(table.as_trace(log_prob, smoothed))


class Vimco(Estimator):
    """REINFORCE on ``F = log mean_k p(word | s_k)``, for K cells drawn (Mnih and Rezende 2016).

    F is the paper's lower bound at K = 1, and tightens to ``log p(word)`` as K grows. A cell's
    baseline is F with that cell's log-probability replaced by the mean of the others'. The samples
    are looked up in the table of every cell's likelihood, so a step costs as much as `Exact`'s.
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
    "learned-baseline": LearnedBaseline,
    "soft-baseline": SoftBaseline,
    "paper": MovingAverage,
    "reinforce": Reinforce,
    "gumbel": Gumbel,
}


def find_estimator(name: str) -> type[Estimator]:
    return plugins.find("--estimator", name, ESTIMATORS, Estimator)

"""Estimators that sample a path of cells through each caption. They serve both decoders.

They raise ``E_s[log p(y | s)]``, a lower bound on ``log p(y)``, whose gradient is

    E_s[ grad log p(y | s)  +  sum_t advantage_t * grad log p(s_t) ]

The REINFORCE estimators differ only in the advantage.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from captioning import distributed
from captioning.attention.readouts import Pick, Sample, StraightThrough
from captioning.model.forcing import Forcing
from captioning.model.trace import Trace
from captioning.settings import EstimatorSettings
from captioning.training.estimators.base import Estimate, Estimator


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
    """The paper's baseline, one number: ``b <- 0.9 b + 0.1 log p(y | s)``."""

    defaults: ClassVar = {"reinforce_weight": 0.1, "entropy_weight": 0.002, "expected_share": 0.5}
    baseline: Tensor

    def __init__(self, settings: EstimatorSettings) -> None:
        super().__init__(settings)
        self.register_buffer("baseline", torch.zeros(()))

    def reward_and_baseline(self, trace: Trace) -> tuple[Tensor, Tensor]:
        reward = trace.log_prob.sum(-1, keepdim=True)
        before = self.baseline.clone()  # one that had seen this batch would bias the gradient
        rewards, captions = distributed.total(torch.stack([reward.sum(), trace.mask[..., 0].sum()]))
        self.baseline.lerp_(rewards / captions, 0.1)
        return reward, before


class LeaveOneOut(Reinforce):
    """Each run of a caption is held against the mean of its other runs (Kool et al. 2019)."""

    uses = (*Reinforce.uses, "discount")
    defaults: ClassVar = {"samples": 2, "anneal": 0.5}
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

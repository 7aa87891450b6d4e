"""Estimators for `votes`, where a cell answers for one word and one pass tries them all."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from captioning.model.forcing import Forcing
from captioning.training.estimators.base import Estimate, Estimator


class Exact(Estimator):
    """``log p(word) = log sum_i alpha_i p(word | i)``. Nothing is drawn, so nothing varies."""

    uses = ()
    defaults: ClassVar = {"entropy_weight": 0.0}
    needs_votes = True

    def forward(self, forcing: Forcing) -> Estimate:
        ballot = forcing.ballot()
        log_prob = (ballot.log_alpha + ballot.log_prob).logsumexp(-1)
        smoothed = (ballot.log_alpha.detach().exp() * ballot.mean_log_prob).sum(-1)
        return Estimate(ballot.as_trace(log_prob, smoothed))


class Vimco(Estimator):
    """REINFORCE on ``F = log mean_k p(word | s_k)``, for K cells drawn (Mnih and Rezende 2016).

    F is the paper's bound at K = 1, and rises to ``log p(word)`` as K grows. A cell's baseline is
    F with that cell's log-probability replaced by the mean of the others'.
    """

    uses = ("samples", "reinforce_weight")
    defaults: ClassVar = {"samples": 16, "entropy_weight": 0.0, "anneal": 0.5}
    least_samples = 2
    needs_votes = True

    def forward(self, forcing: Forcing) -> Estimate:
        ballot = forcing.ballot(count := self.settings.samples)
        cells = ballot.drawn  # (B, N, T, K)
        f = ballot.log_prob.gather(-1, cells)
        bound = f.logsumexp(-1) - math.log(count)
        baseline = _without_each(f.detach()) - math.log(count)
        advantage = (bound.detach()[..., None] - baseline) * ballot.mask[..., None]
        choice = (advantage * ballot.log_alpha.gather(-1, cells)).sum(-1)
        logged = {
            "baseline": baseline.mean(-1) * ballot.mask,
            "advantage_mean": advantage.mean(-1),
            "advantage_square": advantage.square().mean(-1),
        }
        trace = ballot.as_trace(bound, ballot.mean_log_prob.gather(-1, cells).mean(-1))
        return Estimate(trace, self.settings.reinforce_weight * choice, logged)


def _without_each(f: Tensor) -> Tensor:
    """``logsumexp(f)`` with entry k replaced by the mean of the others, for each k."""
    top = f.amax(-1, keepdim=True)
    odds = (f - top).clamp(min=-80).exp()
    before = F.pad(odds.cumsum(-1), (1, -1))  # no subtraction: one entry may be all of the sum
    after = F.pad(odds.flip(-1).cumsum(-1), (1, -1)).flip(-1)
    stand_in = (f.sum(-1, keepdim=True) - f) / (f.shape[-1] - 1)
    return torch.logaddexp((before + after).log() + top, stand_in)

"""What is minimised. Soft and hard attention are one decoder under different objectives.

Hard attention maximises ``E_s[log p(y | s)]``, a lower bound on ``log p(y)``, whose gradient is

    E_s[ grad log p(y | s)  +  sum_t advantage_t * grad log p(s_t) ]

The REINFORCE estimators differ only in the advantage.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from captioning import distributed
from captioning.attention import readouts
from captioning.config import Config, known
from captioning.model.decoder import Decoder, Trace
from captioning.model.forcing import teacher_force


class Loss(NamedTuple):
    """Sums over the batch's tokens. The caller divides by the token count of all ranks."""

    total: Tensor  # to differentiate; under REINFORCE its value means nothing
    sums: dict[str, Tensor]  # to log


class Objective(nn.Module):
    """The words' likelihood under the model's own read-out: soft attention, and the controls."""

    def __init__(self, decoder: Decoder, config: Config) -> None:
        super().__init__()
        self.decoder, self.config = decoder, config

    def forward(self, features: Tensor, tokens: Tensor, progress: float = 1.0) -> Loss:
        """`progress` runs from 0 to 1 over the run."""
        readout = readouts.READOUTS[self.config.readout]
        trace = teacher_force(self.decoder, features, tokens, readout)
        total, sums = self.likelihood(trace)
        return Loss(total + self.config.focus * trace.entropy.sum(), sums)

    def likelihood(self, trace: Trace, copies: int = 1) -> Loss:
        """The smoothed negative log-likelihood and the doubly stochastic penalty."""
        smoothing, nll = self.config.label_smoothing, -trace.log_prob.sum()
        total = (1 - smoothing) * nll - smoothing * trace.mean_log_prob.sum()
        sums = {"nll": nll, "entropy": trace.entropy.sum(), "gate": trace.gate.sum()}
        if weight := self.config.doubly_stochastic:  # sum_i (1 - sum_t alpha_ti)^2
            looked = (trace.log_alpha.exp() * trace.mask[..., None]).sum(2)
            sums["penalty"] = ((1 - looked).square() * trace.mask[..., :1]).sum()
            total = total + weight * sums["penalty"]
        sums["loss"] = total
        return Loss(total / copies, {name: x.detach() / copies for name, x in sums.items()})


class Hard(Objective):
    """What the estimators share: the entropy's reward, and steps on the expected context."""

    def forward(self, features: Tensor, tokens: Tensor, progress: float = 1.0) -> Loss:
        config = self.config
        annealing = max(0, 1 - progress / config.anneal) if config.anneal else 0
        soft_share = max(known(config.expected_share), annealing)
        if soft_share and self._common_coin() < soft_share:
            return self.likelihood(teacher_force(self.decoder, features, tokens, readouts.expected))
        (total, sums), entropy = self.estimate(features, tokens, known(config.samples))
        weight = known(config.entropy_weight) * (1 - progress if config.entropy_decay else 1)
        return Loss(total - weight * entropy, sums)

    def estimate(self, features: Tensor, tokens: Tensor, samples: int) -> tuple[Loss, Tensor]:
        """The loss, and the attention's summed entropy, both averaged over the samples."""
        raise NotImplementedError

    @staticmethod
    def _common_coin() -> float:
        """Rank 0's draw, so that all ranks take the same kind of step."""
        return float(distributed.total(torch.rand(()) * distributed.is_main()))


class Gumbel(Hard):
    """Straight-through Gumbel-softmax: no REINFORCE, little noise, and a bias."""

    def estimate(self, features: Tensor, tokens: Tensor, samples: int) -> tuple[Loss, Tensor]:
        readout = partial(readouts.straight_through, temperature=self.config.temperature)
        trace = teacher_force(self.decoder, features, tokens, readout, samples)
        return self.likelihood(trace, samples), trace.entropy.sum() / samples


class Reinforce(Hard):
    """No baseline: every cell earns its whole caption's log-likelihood (Williams 1992)."""

    def estimate(self, features: Tensor, tokens: Tensor, samples: int) -> tuple[Loss, Tensor]:
        trace = teacher_force(self.decoder, features, tokens, readouts.sample, samples)
        return self.reinforce(trace, samples, *self.reward_and_baseline(trace, samples))

    def reinforce(
        self, trace: Trace, samples: int, reward: Tensor, baseline: Tensor
    ) -> tuple[Loss, Tensor]:
        total, sums = self.likelihood(trace, samples)
        advantage = (reward - baseline).detach() * trace.mask
        log_chosen = (trace.weights * trace.log_alpha).sum(-1)
        total = (
            total - known(self.config.reinforce_weight) * (advantage * log_chosen).sum() / samples
        )
        sums["baseline"] = (baseline.detach() * trace.mask).sum() / samples
        sums["advantage_mean"] = advantage.sum() / samples
        sums["advantage_square"] = advantage.square().sum() / samples
        return Loss(total, sums), trace.entropy.sum() / samples

    def reward_and_baseline(self, trace: Trace, samples: int) -> tuple[Tensor, Tensor]:
        """Both broadcast to (B, N, T)."""
        return trace.log_prob.sum(-1, keepdim=True), trace.log_prob.new_zeros(())

    def to_go(self, log_prob: Tensor) -> Tensor:
        """``sum_{u >= t} discount^(u - t) log p(y_u)``: a cell cannot change earlier words."""
        position = torch.arange(log_prob.shape[-1], device=log_prob.device)
        delay = (position[:, None] - position).to(log_prob.dtype)  # [u, t]
        return (log_prob[..., None] * (self.config.discount ** delay.abs()).tril()).sum(-2)


class MovingAverage(Reinforce):
    """The paper's baseline, one number: ``b <- 0.9 b + 0.1 log p(y | s)``."""

    baseline: Tensor

    def __init__(self, decoder: Decoder, config: Config) -> None:
        super().__init__(decoder, config)
        self.register_buffer("baseline", torch.zeros(()))

    def reward_and_baseline(self, trace: Trace, samples: int) -> tuple[Tensor, Tensor]:
        reward = trace.log_prob.sum(-1, keepdim=True)
        before = self.baseline.clone()  # one that had seen this batch would bias the gradient
        rewards, captions = distributed.total(torch.stack([reward.sum(), trace.mask[..., 0].sum()]))
        self.baseline.lerp_(rewards / captions, 0.1)
        return reward, before


class LeaveOneOut(Reinforce):
    """Each run of a caption is held against the mean of its other runs (Kool et al. 2019)."""

    def reward_and_baseline(self, trace: Trace, samples: int) -> tuple[Tensor, Tensor]:
        reward = self.to_go(trace.log_prob.detach())
        runs = reward.unflatten(1, (-1, samples))
        others = (runs.sum(2, keepdim=True) - runs) / (samples - 1)
        return reward, others.flatten(1, 2)


class SoftBaseline(Reinforce):
    """The baseline is a pass on the expected context (Deng et al. 2018).

    That pass shares the samples' dropout masks, and is not trained.
    """

    def estimate(self, features: Tensor, tokens: Tensor, samples: int) -> tuple[Loss, Tensor]:
        def first_is_soft(log_alpha: Tensor) -> readouts.Pick:
            weights = readouts.sample(log_alpha).weights
            weights[:, :: samples + 1] = log_alpha[:, :: samples + 1].detach().exp()
            return readouts.Pick(weights)

        both = teacher_force(self.decoder, features, tokens, first_is_soft, samples + 1)
        trace = Trace(*(x.unflatten(1, (-1, samples + 1))[:, :, 1:].flatten(1, 2) for x in both))
        soft = both.log_prob[:, :: samples + 1].repeat_interleave(samples, dim=1)
        return self.reinforce(trace, samples, self.to_go(trace.log_prob), self.to_go(soft))


ESTIMATORS: dict[str, type[Hard]] = {
    "leave-one-out": LeaveOneOut,
    "soft-baseline": SoftBaseline,
    "paper": MovingAverage,
    "reinforce": Reinforce,
    "gumbel": Gumbel,
}


def build_objective(decoder: Decoder, config: Config) -> Objective:
    kind = ESTIMATORS[config.estimator] if config.attention == "hard" else Objective
    return kind(decoder, config)

"""Which captions a step learns from, and what each of their words costs.

A word loss knows nothing of how cells are chosen, and so goes with any estimator.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from captioning.config.settings import Settings
from captioning.model.attention.readouts import find_readout
from captioning.model.decoder import Decoder
from captioning.model.teacher_forcing import Trace
from captioning.system import distributed
from captioning.training.batches import Batch
from captioning.training.estimators import Estimate, Forcing, find_estimator


class Targets(NamedTuple):
    tokens: Tensor  # (B, N, T), on the CPU
    weights: Tensor  # (B, N): how much each caption is to be made likelier
    sums: Mapping[str, Tensor] = MappingProxyType({})  # to log
    trace: Trace | None = None  # if the captions were sampled with their cells, that very pass


class WordLoss(Protocol):
    def targets(self, decoder: Decoder, batch: Batch) -> Targets: ...

    def cost(self, trace: Trace) -> Tensor:
        """(B, N, T), before the captions' weights."""


@dataclass(frozen=True)
class Likelihood:
    """The references' negative log-likelihood, with `smoothing` of it spread over all words."""

    smoothing: float

    def targets(self, decoder: Decoder, batch: Batch) -> Targets:
        ones = torch.ones(batch.tokens.shape[:2], device=batch.features.device)
        return Targets(batch.tokens, ones)

    def cost(self, trace: Trace) -> Tensor:
        return -(1 - self.smoothing) * trace.log_prob - self.smoothing * trace.mean_log_prob


class Loss(NamedTuple):
    """Sums over the batch's tokens. The caller divides by the token count of all ranks."""

    total: Tensor  # to differentiate; under REINFORCE its value means nothing
    sums: dict[str, Tensor]  # to log


class Objective(nn.Module):
    def __init__(
        self, decoder: Decoder, settings: Settings, word_loss: WordLoss | None = None
    ) -> None:
        super().__init__()
        self.decoder, self.settings = decoder, settings
        self.word_loss = word_loss or Likelihood(settings.label_smoothing)
        hard = settings.attention == "hard"
        self.estimator = find_estimator(settings.estimator)(settings) if hard else None
        self.readout = find_readout("expected" if hard else settings.readout)  # if none estimates

    def forward(self, batch: Batch, progress: float = 1.0) -> Loss:
        """`progress` runs from 0 to 1 over the run."""
        settings = self.settings
        targets = self.word_loss.targets(self.decoder, batch)
        forcing = Forcing(self.decoder, batch.features, targets.tokens)
        if targets.trace:  # the cells were sampled with the words, and earn the same weight
            estimate = Estimate(targets.trace, targets.trace.log_pick)
        elif self.estimator and not self._is_soft_step(progress):
            estimate = self.estimator(forcing)
        else:
            estimate = Estimate(forcing.trace(self.readout))

        trace = estimate.trace
        copies = trace.tokens.shape[1] // targets.tokens.shape[1]
        weights = targets.weights.repeat_interleave(copies, dim=1)[..., None]
        sums = {name: term.sum() for name, term in estimate.logged.items()}
        sums["nll"], sums["gate"] = -trace.log_prob.sum(), trace.gate.sum()
        sums["entropy"] = -(trace.log_alpha.exp() * trace.log_alpha).sum()
        sums["loss"] = (weights * self.word_loss.cost(trace)).sum()
        if settings.doubly_stochastic:
            sums["penalty"] = _doubly_stochastic_penalty(trace, batch.features.shape[1])
            sums["loss"] = sums["loss"] + settings.doubly_stochastic * sums["penalty"]

        total, entropy_cost = sums["loss"], settings.focus
        if isinstance(estimate.choice, Tensor):
            sums["reinforce"] = -(weights * estimate.choice).sum()
            total = total + sums["reinforce"]
        if self.estimator:
            entropy_cost = -settings.entropy_weight * (1 - progress * settings.entropy_decay)
        if entropy_cost:
            total = total + entropy_cost * sums["entropy"]
        means = {name: x.detach() / copies for name, x in sums.items()}
        return Loss(total / copies, means | dict(targets.sums))

    def _is_soft_step(self, progress: float) -> bool:
        """Whether hard attention trains on the expected context this time, on all ranks alike."""
        settings = self.settings
        annealing = max(0, 1 - progress / settings.anneal) if settings.anneal else 0
        if not (share := max(settings.expected_share, annealing)):
            return False
        coin = torch.rand(())
        return bool(distributed.total(coin if distributed.is_main() else 0 * coin) < share)


def _doubly_stochastic_penalty(trace: Trace, cells: int) -> Tensor:
    """``sum_i (1 - sum_t alpha_ti)^2``, over the cells and not the sentinel."""
    looked = (trace.log_alpha[..., :cells].exp() * trace.mask[..., None]).sum(2)
    return ((1 - looked).square() * trace.mask[..., :1]).sum()

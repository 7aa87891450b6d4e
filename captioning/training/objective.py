"""The training objective: run the estimator, add the word loss, and add each loss term.

The word loss says which captions a step learns from, and what each of their words costs. It knows
nothing of how cells are chosen, so it goes with any estimator.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from captioning.config.settings import Settings
from captioning.model.attention.readouts import find_readout
from captioning.model.decoder import Decoder
from captioning.model.teacher_forcing import Trace
from captioning.system import devices, distributed
from captioning.training.batches import Batch
from captioning.training.estimators import Estimate, Forcing, find_estimator
from captioning.training.loss_terms import build_terms, entropy


class Targets(NamedTuple):
    """The captions that one step learns from."""

    tokens: Tensor  # (B, N, T), on the CPU
    weights: Tensor  # (B, N), in the loss; a negative weight makes its caption less likely
    sums: Mapping[str, Tensor] = MappingProxyType({})  # to log
    trace: Trace | None = None  # the pass that sampled the captions, if it also sampled their cells


class WordLoss(Protocol):
    def targets(self, decoder: Decoder, batch: Batch) -> Targets: ...

    def cost(self, trace: Trace) -> Tensor:
        """Returns each token's cost (B, N, T), before the captions' weights are applied."""


@dataclass(frozen=True)
class Likelihood:
    """The reference captions' negative log-likelihood, with label smoothing."""

    smoothing: float

    def targets(self, decoder: Decoder, batch: Batch) -> Targets:
        ones = torch.ones(batch.tokens.shape[:2], device=batch.features.device)
        return Targets(batch.tokens, ones)

    def cost(self, trace: Trace) -> Tensor:
        return -(1 - self.smoothing) * trace.log_prob - self.smoothing * trace.mean_log_prob


class Loss(NamedTuple):
    """Sums over the batch's tokens. The caller divides them by `batch.token_count`."""

    total: Tensor  # to differentiate; under REINFORCE, only its gradient has a meaning
    sums: dict[str, Tensor]  # to log; "loss" is the word loss with the terms


class Objective(nn.Module):
    """Maps a batch to its `Loss`. Its parameters are the decoder's, estimator's and terms'."""

    def __init__(
        self, decoder: Decoder, settings: Settings, word_loss: WordLoss | None = None
    ) -> None:
        super().__init__()
        self.decoder, self.settings = decoder, settings
        self.word_loss = word_loss or Likelihood(settings.label_smoothing)
        hard = settings.attention == "hard"
        with devices.seeded(settings.seed + 1):  # the decoder's first weights use the seed itself
            self.estimator = find_estimator(settings.estimator)(settings) if hard else None
            self.terms: Any = build_terms(settings)
        self.readout = find_readout("expected" if hard else settings.readout)  # for soft steps

    def forward(self, batch: Batch, progress: float = 1.0) -> Loss:
        """`progress` goes from 0 to 1 over the run. It drives --anneal and --entropy-decay."""
        with devices.autocast(batch.features.device, self.settings.precision):
            targets = self.word_loss.targets(self.decoder, batch)
            estimate = self._estimate(batch, targets, progress)
            trace = estimate.trace
            samples = trace.tokens.shape[1] // targets.tokens.shape[1]  # runs of each caption
            weights = targets.weights.repeat_interleave(samples, dim=1)[..., None]

            sums = _diagnostics(estimate)
            total = sums["loss"] = (weights * self.word_loss.cost(trace)).sum()
            if isinstance(estimate.choice, Tensor):
                sums["reinforce"] = -(weights * estimate.choice).sum()
                total = total + sums["reinforce"]
            if estimate.loss is not None:
                sums["estimator_loss"] = estimate.loss
                total = total + estimate.loss
            for name, term in self.terms.items():
                term.progress = progress
                value = term(trace, batch)
                total = total + value
                sums |= term.logged(name, value)
                if term.in_logged_loss:
                    sums["loss"] = sums["loss"] + value

        for_one_sample = {name: x.detach() / samples for name, x in sums.items()}
        return Loss(total / samples, for_one_sample | dict(targets.sums))

    def soft_share(self, progress: float) -> float:
        """The chance that a step of hard attention is trained on the expected context instead."""
        anneal = self.settings.anneal
        return max(self.settings.expected_share, 1 - progress / anneal if anneal else 0)

    def _estimate(self, batch: Batch, targets: Targets, progress: float) -> Estimate:
        if targets.trace:  # the cells were sampled with the words, and earn the same reward
            return Estimate(targets.trace, targets.trace.log_pick)
        forcing = Forcing(self.decoder, batch.features, targets.tokens)
        if self.estimator and not self._is_soft_step(progress):
            return self.estimator(forcing)
        return Estimate(forcing.trace(self.readout))

    def _is_soft_step(self, progress: float) -> bool:
        """Tosses a coin. All ranks take rank 0's, so that they train the same parameters."""
        share = self.soft_share(progress)
        if not share:
            return False
        coin = torch.rand(())
        return bool(distributed.total(coin if distributed.is_main() else 0 * coin) < share)


@torch.no_grad()
def _diagnostics(estimate: Estimate) -> dict[str, Tensor]:
    """Sums over the tokens that are only logged."""
    trace = estimate.trace
    sums = {"nll": -trace.log_prob.sum(), "gate": trace.gate.sum(), "entropy": entropy(trace)}
    for name, given in estimate.logged.items():
        value = torch.as_tensor(given).to(trace.log_prob.dtype)
        per_token = value if value.shape == trace.mask.shape else value.mean()
        sums[name] = (per_token * trace.mask).sum()
    return sums

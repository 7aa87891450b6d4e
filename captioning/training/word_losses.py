"""Which captions a step learns from, and what each of their words costs.

A word loss knows nothing of how cells are chosen, and so goes with any estimator.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from captioning.data.batches import Batch
from captioning.model.decoder import Decoder
from captioning.model.trace import Trace


class Targets(NamedTuple):
    tokens: Tensor  # (B, N, T), on the CPU
    weights: Tensor  # (B, N): how much each caption is to be made likelier
    sums: Mapping[str, Tensor] = MappingProxyType({})  # to log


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

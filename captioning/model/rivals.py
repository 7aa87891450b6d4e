"""The words that a caption's words beat."""

import math
from dataclasses import dataclass

from torch import Tensor, stack
from torch.nn import functional as F

from captioning.attention.readouts import Pick, Readout
from captioning.model.decoder import Decoder, Memory
from captioning.model.trace import Trace
from captioning.tokens import PAD, START, UNKNOWN


@dataclass(frozen=True)
class _Again(Readout):
    """Reads what was read before, even if that was sampled."""

    weights: Tensor

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        return Pick.mixture(self.weights)


def rivals(decoder: Decoder, memory: Memory, trace: Trace, count: int) -> tuple[Tensor, Tensor]:
    """At each word of `trace`, the likeliest tokens and their probabilities: (B, N, T, count)."""
    state = decoder.start(memory, trace.tokens.shape[1])
    steps = []
    for t, previous in enumerate(F.pad(trace.tokens, (1, -1), value=START).unbind(-1)):
        readout = _Again(trace.weights[:, :, t])
        state, _, log_probs = decoder.next_word(memory, state, previous, t, readout)
        log_probs[..., [PAD, START, UNKNOWN]] = -math.inf
        steps.append(log_probs.topk(min(count, log_probs.shape[-1] - 3)))
    log_probs, tokens = (stack(column, dim=2) for column in zip(*steps, strict=True))
    return tokens, log_probs.exp()

"""Keeps a steered caption from naming one thing twice.

A model that sees one object alone reads it for every word, and writes "a bowl of broccoli and
broccoli". So a recent word may not come again, nor may the words that are most like it.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.data.vocabulary import PAD, SPECIALS
from captioning.model.attention.readouts import Readout
from captioning.model.decoder import AttentionOutput, Decoder, Memory

RECENT = 10  # a word is banned for this many words after it was written
ALIKE = 3  # similar words that are banned with it, such as horses and pony for horse
COMMON = len(SPECIALS) + 8  # the first tokens are the commonest, such as "a", and always allowed
FEWEST_WORDS = 200  # a smaller vocabulary, of scenes or of letters, has to use its words again


class WithoutRepeats:
    """Wraps `decoder` for beam search, and bans recent words after the first `forced` ones."""

    def __init__(self, decoder: Decoder, forced: int) -> None:
        self.decoder, self.forced, self.prepare_for = decoder, forced, decoder.prepare_for
        output = getattr(decoder, "output", None)  # a plug-in need not have one
        table = (output if isinstance(output, nn.Linear) else decoder.embedding).weight
        self.vectors = F.normalize(table - table.mean(0), dim=1)  # (V, E)

    def start(self, memory: Memory, captions: int) -> tuple[Any, Tensor]:
        """The decoder's state, and the tokens that each recent word rules out."""
        shape = (len(memory.mean), captions, RECENT, 1 + ALIKE)
        return self.decoder.start(memory, captions), memory.mean.new_full(shape, PAD).long()

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        own, logits, attention = self.decoder.step(memory, state[0], word, position, readout)
        alike = (self.vectors[word] @ self.vectors.T).topk(1 + ALIKE).indices  # itself first
        alike = alike.where((alike >= COMMON) & (word[..., None] >= COMMON), PAD)
        recent = torch.cat([state[1][:, :, 1:], alike[:, :, None]], dim=2)
        tokens = recent.flatten(2).where(position[..., None] >= self.forced, PAD)
        banned = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, tokens, True)
        # The banned words' probability goes to padding, which is never written. That leaves the
        # probabilities of all other words unchanged.
        allowed = logits.float().masked_fill(banned, -math.inf)
        allowed[..., PAD] = logits.float().masked_fill(~banned, -math.inf).logsumexp(-1)
        return (own, recent), allowed, attention

"""Multi-head attention: each word takes several looks at the picture.

pip install ./examples/decoders
captioning train soft --decoder multi_head_decoder:MultiHead
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from captioning.extend import AttentionOutput, Decoder, Memory, Readout

HEADS = 4


class MultiHead(Decoder):
    """Each head has its own query. Under hard attention, each reads a cell of its own."""

    def __init__(self, settings: Any, words: int, grid: Any) -> None:
        super().__init__(settings, words, grid)
        hidden = settings.hidden_size
        self.lstm = nn.LSTMCell(settings.embedding_size, hidden)
        self.queries = nn.Linear(hidden, HEADS * hidden)
        self.mix = nn.Linear(hidden + HEADS * self.width, hidden)
        self.output = nn.Linear(hidden, words)

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        e = self.embed(word)  # (B, N, E); an LSTMCell takes rows
        rows = self.lstm(e.flatten(0, 1), tuple(x.flatten(0, 1) for x in state))
        h, c = (x.unflatten(0, word.shape) for x in rows)

        queries = self.queries(self.query(h, e)).chunk(HEADS, dim=-1)
        heads = [self.attend(memory, query, position, readout) for query in queries]
        attention = AttentionOutput(
            context=torch.cat([head.context for head in heads], dim=-1),
            # The maps that are drawn and scored are the heads' mean.
            log_alpha=torch.stack([head.log_alpha for head in heads]).logsumexp(0)
            - math.log(HEADS),
            weights=torch.stack([head.weights for head in heads]).mean(0),
            # REINFORCE needs the log-probability of all the picks together.
            log_pick=torch.stack([head.log_pick for head in heads]).sum(0),
            gate=heads[0].gate,
        )
        mixed = self.mix(torch.cat([h, attention.context], dim=-1)).tanh()
        return (h, c), self.output(self.dropout(mixed)), attention

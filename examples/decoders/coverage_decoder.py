"""Coverage (Tu et al. 2016): the decoder knows how much of each cell it has already read.

pip install ./examples/decoders
captioning train hard --decoder coverage_decoder:Coverage
"""

from typing import Any

import torch
from torch import Tensor, nn

from captioning.extend import AttentionOutput, Decoder, Memory, Readout


class Coverage(Decoder):
    """``alpha = softmax_i (score(h, a_i) + (w . h) coverage_i)``, and ``coverage += weights``."""

    def __init__(self, settings: Any, words: int, grid: Any) -> None:
        super().__init__(settings, words, grid)
        hidden = settings.hidden_size
        self.cell_count = grid.rows * grid.columns
        self.lstm = nn.LSTMCell(settings.embedding_size, hidden)
        self.penalty = nn.Linear(hidden, 1)
        self.mix = nn.Linear(hidden + self.width, hidden)
        self.output = nn.Linear(hidden, words)

    def start(self, memory: Memory, captions: int) -> dict[str, Tensor]:
        h, c = super().start(memory, captions)
        return {"h": h, "c": c, "coverage": h.new_zeros(*h.shape[:2], self.cell_count)}

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        e = self.embed(word)  # (B, N, E); an LSTMCell takes rows
        rows = self.lstm(e.flatten(0, 1), (state["h"].flatten(0, 1), state["c"].flatten(0, 1)))
        h, c = (x.unflatten(0, word.shape) for x in rows)

        bias = self.penalty(h) * state["coverage"]  # (B, N, L)
        attention = self.attend(memory, self.query(h, e), position, readout, bias)
        coverage = state["coverage"] + attention.weights[..., : self.cell_count]  # no sentinel
        attention = attention._replace(hidden=h)  # for `trace.hidden`; h has not read the cell

        mixed = self.mix(torch.cat([h, attention.context], dim=-1)).tanh()
        return {"h": h, "c": c, "coverage": coverage}, self.output(self.dropout(mixed)), attention

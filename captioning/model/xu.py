"""The decoder of Xu et al. (2015), with the numbers of their equations.

    alpha    = softmax_i f_att(a_i, h)                      (4, 5)
    z        = phi(a, alpha)                                (6): one cell (9), or the mean (13)
    z        = sigmoid(f_beta(h)) z                         section 4.2.1
    h, c     = LSTM([E y, z], h, c)                         (1, 2, 3)
    p(word)  = softmax(L_o tanh(E y + L_h h + L_z z))       (7)

Unless --no-project-word is given, E y also joins the query, and is projected in (7).
"""

from typing import Any

import torch
from torch import Tensor, nn

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Readout
from captioning.model.attention.sentinel import Recall
from captioning.model.decoder import AttentionOutput, Decoder, LstmState, Memory, initialise


class Xu(Decoder):
    output: nn.Linear

    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__(settings, words, grid)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.gate = nn.Linear(hidden, 1)  # f_beta
        self.lstm = nn.LSTMCell(embedding + self.width, hidden)
        self.deep_word = nn.Linear(embedding, embedding) if settings.project_word else nn.Identity()
        self.deep_state = nn.Linear(hidden + self.width, embedding)  # L_h and L_z
        self.output = nn.Linear(embedding, words)  # L_o
        self.recall = Recall(embedding, hidden, self.width) if self.sentinel else None
        initialise(self, (embedding, self.width))
        nn.init.ones_(self.gate.bias)  # mostly open, so that the image counts from the first step

    def advance(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        h, c = state  # (B, N, H)
        e = self.embed(word)  # (B, N, E)

        attention = self.attend(memory, self.query(h, e), position, readout)  # (4, 5, 6)
        z = attention.context  # (B, N, D)
        if self.recall:
            z = z + self.recall(e, h, c, attention.weights)
        beta = self.gate(h).sigmoid().type_as(e)
        z = beta * z

        rows = self.lstm(torch.cat([e, z], -1).flatten(0, 1), (h.flatten(0, 1), c.flatten(0, 1)))
        h, c = (x.unflatten(0, word.shape).type_as(e) for x in rows)  # (1, 2, 3)

        deep = self.deep_word(e) + self.deep_state(torch.cat([h, z], -1))  # (7), before L_o
        attention = attention._replace(context=z, gate=beta[..., 0], hidden=state[0])
        return LstmState(h, c), self.dropout(deep.tanh()), attention

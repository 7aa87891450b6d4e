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
from captioning.model.teacher_forcing import Trace, as_trace, previous_words, unroll
from captioning.system.devices import for_products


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

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        e = self.embed(word)  # (B, N, E)
        state, read, attention = self.recur(memory, state, e, position, readout)
        return state, self.output(self.deep_output(e, read)), attention

    def recur(
        self, memory: Memory, state: Any, e: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        """Attends, and updates the LSTM. In place of logits it returns [h, z], for (7)."""
        h, c = state  # (B, N, H)

        attention = self.attend(memory, self.query(h, e), position, readout)  # (4, 5, 6)
        z = attention.context  # (B, N, D)
        if self.recall:
            z = z + self.recall(e, h, c, attention.weights)
        beta = self.gate(h).sigmoid().type_as(e)
        z = beta * z
        attention = attention._replace(context=z, gate=beta[..., 0], hidden=h)

        rows = self.lstm(torch.cat([e, z], -1).flatten(0, 1), (h.flatten(0, 1), c.flatten(0, 1)))
        h, c = (x.view(h.shape).type_as(e) for x in rows)  # (1, 2, 3)
        return LstmState(h, c), for_products(torch.cat([h, z], -1)), attention

    def deep_output(self, e: Tensor, read: Tensor) -> Tensor:
        """Equation (7) before L_o, where `read` is [h, z]."""
        return self.dropout((self.deep_word(e) + self.deep_state(read)).tanh())

    def teacher_force(self, memory: Memory, state: Any, tokens: Tensor, readout: Readout) -> Trace:
        """Loops over `recur` alone. What comes before and after it runs once for all words."""
        if type(self).step is not Xu.step:
            return super().teacher_force(memory, state, tokens, readout)
        e = self.embed(previous_words(tokens, memory.mean.device))  # (B, N, T, E)
        read, attention = unroll(self.recur, memory, state, e, tokens, readout)
        return as_trace(self.output, self.deep_output(e, read), attention, tokens)

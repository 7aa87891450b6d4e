"""The paper's decoder (Xu et al. 2015, section 3.1): attend, then feed what was read to the LSTM.

    alpha    = softmax_i score(h + W e, a_i)
    z        = sigmoid(f_beta(h)) * read(alpha, a)
    h, c     = LSTM([e, z], h, c)
    p(word)  = softmax(L_o tanh(L_e e + L_h h + L_z z))

With a sentinel, looking nowhere reads ``W_s (sigmoid(W [e, h]) * tanh(c))`` (Lu et al. 2017).
"""

from typing import Any

import torch
from torch import Tensor, nn

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Expected, Readout
from captioning.model.decoder import AttentionOutput, Decoder, LstmState, Memory, initialise_words
from captioning.model.layers import Linear, initialise_lstm, shared_dropout
from captioning.model.teacher_forcing import Packing, Trace, leading, target_log_probs


class Xu(Decoder):
    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__(settings, words, grid)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.gate = nn.Linear(hidden, 1)
        self.lstm = nn.utils.skip_init(nn.LSTMCell, embedding + self.width, hidden)
        initialise_lstm(self.lstm, (embedding, self.width))
        self.deep_word = Linear(embedding, embedding) if settings.project_word else nn.Identity()
        self.deep_state = Linear(hidden + self.width, embedding)
        self.output = Linear(embedding, words)
        initialise_words(self.embedding, self.output)
        nn.init.ones_(self.gate.bias)  # mostly open, so that the image counts from the first step
        if self.sentinel:
            self.sentinel_gate = nn.Linear(embedding + hidden, hidden)
            self.sentinel_value = nn.Linear(hidden, self.width, bias=False)

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        e = self.embed(word)
        state, attention = self.recur(memory, state, e, position, readout)
        return state, self.predict(e, state.hidden, attention.context), attention

    def recur(
        self, memory: Memory, state: LstmState, e: Tensor, position: Tensor, readout: Readout
    ) -> tuple[LstmState, AttentionOutput]:
        """Attend, and advance the LSTM."""
        h, c = state
        attention = self.attend(memory, self.query(h, e), position, readout)
        z = attention.context
        if self.sentinel:
            remembered = self.sentinel_gate(torch.cat([e, h], dim=-1)).sigmoid() * c.tanh()
            z = z + attention.weights[..., -1:] * self.sentinel_value(remembered)
        gate = self.gate(h).sigmoid().to(self.dtype)
        z = gate * z
        rows = self.lstm(torch.cat([e, z], -1).flatten(0, 1), (h.flatten(0, 1), c.flatten(0, 1)))
        state = LstmState(*(x.view(h.shape).to(self.dtype) for x in rows))
        return state, attention._replace(context=z, gate=gate[..., 0])

    def predict(self, e: Tensor, hidden: Tensor, context: Tensor) -> Tensor:
        """The next word's logits, by the paper's deep output layer."""
        mixed = self.deep_word(e) + self.deep_state(torch.cat([hidden, context], dim=-1))
        return self.output(self.dropout(mixed.tanh()))

    _original_step = step

    def forward(
        self,
        features: Tensor,
        tokens: Tensor,
        readout: Readout | None = None,
        copies: int = 1,
        visible: Tensor | None = None,
    ) -> Trace:
        """Equals the loop over `step`, but runs the output layer once, after it."""
        if self.step != self._original_step:
            return super().forward(features, tokens, readout, copies, visible)
        packing = Packing(tokens.cpu(), features.device, copies)
        with shared_dropout(self, copies):
            embedded = self.embed(packing.previous)
        memory = packing.spread(self.prepare(features, visible))
        state, steps = self.start(memory, packing.slots.shape[1]), []
        for t, e in enumerate(packing.split(embedded)):
            memory, state = leading(memory, len(e)), leading(state, *e.shape[:2])
            position = packing.tokens.new_full(e.shape[:2], t)
            state, attention = self.recur(memory, state, e, position, readout or Expected())
            steps.append((state.hidden, *attention))
        hidden, context, *details = map(packing.join, zip(*steps, strict=True))
        with shared_dropout(self, copies):
            logits = self.predict(packing.real(embedded), hidden, context)
        return packing.trace(*target_log_probs(logits, packing.targets), *details)

"""The paper's decoder (Xu et al. 2015, section 3.1): look, then feed what was read to the LSTM.

alpha    = softmax_i score(h + W e, a_i)
z        = sigmoid(f_beta(h)) * read(alpha, a)
h, c     = LSTM([e, z], h, c)
p(word)  = softmax(L_o tanh(L_e e + L_h h + L_z z))
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Readout
from captioning.model.decoder import Decoder, Glance, Memory, State, Word
from captioning.model.layers import LoopLinear
from captioning.model.output import Output
from captioning.model.packing import Packing
from captioning.model.products import Linear

Layer = Callable[[Tensor], Tensor]


class Xu(Decoder):
    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__(settings, words, grid)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.gate = nn.Linear(hidden, 1)
        self.lstm_word = Linear(embedding, 4 * hidden)
        self.lstm_hidden = LoopLinear(hidden, 4 * hidden)
        self.lstm_context = LoopLinear(self.width, 4 * hidden)
        self.deep_word = Linear(embedding, embedding) if settings.project_word else nn.Identity()
        self.deep_state = Linear(hidden + self.width, embedding)
        self.output = Output(embedding, words)
        self.initialise()
        nn.init.ones_(self.gate.bias)  # mostly open, so that the image counts from the first step

    def step(
        self,
        memory: Memory,
        state: State,
        word: Word,
        position: Tensor,
        readout: Readout,
        unrolled: tuple[Layer, Layer] | None = None,
    ) -> tuple[State, Glance]:
        from_hidden, from_context = unrolled or (self.lstm_hidden, self.lstm_context)
        glance = self.attend(memory, state.hidden + word.query, position, readout)
        gate = self.gate(state.hidden).sigmoid()
        glance = glance._replace(context=gate * glance.context, gate=gate[..., 0].to(self.exact))
        gates = word.gates + from_hidden(state.hidden) + from_context(glance.context)
        return self.advance(state, gates), glance

    def along(
        self, memory: Memory, words: Word, packing: Packing, readout: Readout
    ) -> tuple[Tensor, Glance]:
        gates, from_hidden = self.lstm_hidden.unroll(words.gates)
        gates, from_context = self.lstm_context.unroll(gates)
        each_word = map(Word, *map(packing.split, words._replace(gates=gates)))
        state = self.start(memory, packing.tokens.shape[1])
        hiddens, glances = [], []
        for t, (word, (b, n)) in enumerate(zip(each_word, packing.rectangles, strict=True)):
            if b < len(memory.values):
                memory = memory.of(slice(b))
            position = packing.tokens.new_full((b, n), t)
            state, glance = self.step(
                memory, state.first(b, n), word, position, readout, (from_hidden, from_context)
            )
            hiddens.append(state.hidden)
            glances.append(glance)
        return packing.join(hiddens), Glance(*map(packing.join, zip(*glances, strict=True)))

    def emit(self, embedding: Tensor, hidden: Tensor, context: Tensor, copies: int = 1) -> Tensor:
        mixed = self.deep_word(embedding) + self.deep_state(torch.cat([hidden, context], dim=-1))
        return self.dropout(mixed.tanh(), copies)

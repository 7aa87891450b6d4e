"""The default decoder: step first and then look (Luong et al. 2015), and let each cell vote.

    h, c        = LSTM(e, h, c)
    alpha       = softmax_i score(h + W e, a_i)
    g           = L_o tanh(L_e e + L_h h)           what the sentence so far suggests
    u_i         = L_o tanh(L_a a_i)                 what cell i suggests
    p(word)     = softmax(g + read(alpha, u))

What was read is not fed back, so a choice of cell answers for one word alone. This departs from
Xu et al. As L_o is linear, the cells are read before it, and it runs once on the sum.
"""

from torch import Tensor, nn

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Readout
from captioning.model.decoder import Decoder, Glance, Memory, State, Word
from captioning.model.layers import LoopLinear
from captioning.model.output import Output
from captioning.model.packing import Packing
from captioning.model.products import Linear


class Votes(Decoder):
    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__(settings, words, grid)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.lstm_word = Linear(embedding, 4 * hidden)
        self.lstm_hidden = LoopLinear(hidden, 4 * hidden)
        self.deep_word = Linear(embedding, embedding) if settings.project_word else nn.Identity()
        self.deep_state = Linear(hidden, embedding)
        self.deep_cell = Linear(self.width, embedding)
        self.output = Output(embedding, words)
        self.initialise()

    def prepare(self, features: Tensor, visible: Tensor | None = None) -> Memory:
        memory = super().prepare(features, visible)
        return memory._replace(values=self.dropout(self.deep_cell(memory.values).tanh()))

    def step(
        self, memory: Memory, state: State, word: Word, position: Tensor, readout: Readout
    ) -> tuple[State, Glance]:
        state = self.advance(state, word.gates + self.lstm_hidden(state.hidden))
        return state, self.attend(memory, state.hidden + word.query, position, readout)

    def along(
        self, memory: Memory, words: Word, packing: Packing, readout: Readout
    ) -> tuple[Tensor, Glance]:
        """The LSTM waits for no glance, so all words are attended to at once, after it."""
        gates, from_hidden = self.lstm_hidden.unroll(words.gates)
        state = self.start(memory, packing.tokens.shape[1])
        hiddens = []
        for word_gates, (b, n) in zip(packing.split(gates), packing.rectangles, strict=True):
            state = state.first(b, n)
            state = self.advance(state, word_gates + from_hidden(state.hidden))
            hiddens.append(state.hidden)
        hidden = packing.join(hiddens)
        query = packing.by_image(hidden + packing.real(words.query))
        glance = self.attend(memory, query, packing.by_image(packing.positions), readout)
        return hidden, Glance(*map(packing.from_images, glance))

    def suggest(self, embedding: Tensor, hidden: Tensor, copies: int = 1) -> Tensor:
        """The sentence's own part of `emit`."""
        return self.dropout((self.deep_word(embedding) + self.deep_state(hidden)).tanh(), copies)

    def emit(self, embedding: Tensor, hidden: Tensor, context: Tensor, copies: int = 1) -> Tensor:
        return self.suggest(embedding, hidden, copies) + context

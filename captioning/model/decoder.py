"""What both decoders are made of: an LSTM, and attention over the cells.

    h_0, c_0 = f_init(mean_i a_i)                    start
    alpha    = softmax_i score(h + W e, a_i)         attend
    h, c     = LSTM(e, h, c)                         advance
    p(word)  = softmax(L_o ...)                      emit

A step has two halves, `attend` and `advance`. `xu.py` and `votes.py` take them in opposite order.
Tensors are (B, N, ...), for N captions of each of B images, so an image's cells are never copied.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Readout
from captioning.model.attention.scores import IntraAttention, Sizes, Uniform, find_score
from captioning.model.attention.windows import find_window
from captioning.model.cells import Cells, RawCells
from captioning.model.layers import Dropout
from captioning.model.output import Output
from captioning.model.packing import Packing
from captioning.system.devices import for_products

HIDDEN = -1e7  # far below a window's OUTSIDE, so that a hidden cell loses even to those


class Memory(NamedTuple):
    """What stays the same from word to word."""

    values: Tensor  # (B, L, D)
    keys: Tensor  # (B, L, ...)
    mean: Tensor  # (B, 1, D), of the cells
    veil: Tensor  # (B, 1, L), a term of the logits: HIDDEN for a cell that may not be seen, or 0

    def of(self, images: Tensor | slice) -> "Memory":
        return Memory(*(x[images] for x in self))


class State(NamedTuple):
    hidden: Tensor  # (B, N, H): h
    carry: Tensor  # (B, N, H): c

    def first(self, images: int, captions: int) -> "State":
        if (images, captions) == self.hidden.shape[:2]:
            return self
        return State(*(x[:images, :captions] for x in self))


class Word(NamedTuple):
    """The previous word, with its products that need no state."""

    embedding: Tensor
    gates: Tensor
    query: Tensor


class Glance(NamedTuple):
    """One look at the image."""

    context: Tensor  # (B, N, D)
    log_alpha: Tensor  # (B, N, L)
    weights: Tensor  # (B, N, L)
    log_pick: Tensor  # (B, N)
    gate: Tensor  # (B, N), by which the context was multiplied


class Decoder(nn.Module):
    lstm_word: nn.Linear
    output: Output

    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__()
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.width = width = hidden if settings.project_cells else grid.depth
        sizes = Sizes(hidden, width, settings.attention_size, grid.rows * grid.columns)
        control = settings.attention in ("none", "random")
        score = Uniform if control else find_score(settings.score)
        window = find_window("global" if control else settings.window)

        self.cells: nn.Module = RawCells(settings.cell_dropout)
        if settings.project_cells:
            self.cells = Cells(grid, hidden, settings.cell_dropout, score.cell_gain)
        self.intra: IntraAttention | None = None
        if settings.intra:
            between = find_score(settings.intra_score, "--intra-score")
            self.intra = IntraAttention(between, width, settings.intra_heads, sizes.cells)
        self.initial = nn.Linear(width, 2 * hidden)

        self.embedding = nn.Embedding(words, embedding)
        self.word_query = nn.Linear(embedding, hidden, False) if settings.project_word else None
        self.score = score(sizes)
        self.window = window(hidden, grid.rows, grid.columns, settings.window_radius)
        self.dropout = Dropout(settings.dropout)

    def initialise(self) -> None:
        """For a subclass to call, once it has added its layers."""
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.lstm_word.bias.data.chunk(4)[1].add_(1.5)  # slow to forget the first state
        bound = 2 * self.output.in_features**-0.5
        nn.init.uniform_(self.output.weight, -bound, bound)

    @property
    def exact(self) -> torch.dtype:
        """The weights' type. States and softmaxes keep it when products are in bf16."""
        return self.initial.weight.dtype

    def prepare(self, features: Tensor, visible: Tensor | None = None) -> Memory:
        """(B, L, features), once per image. Only the cells that are `visible` (L,) count."""
        cells = self.cells(features)
        veil = cells.new_zeros(len(cells), 1, cells.shape[1])
        if visible is not None:
            veil[..., ~visible] = HIDDEN
        if self.intra:
            cells = self.intra(cells, veil[:1])
        mean = (cells if visible is None else cells[:, visible]).mean(1, keepdim=True)
        values = for_products(cells)  # now, or autocast would make a copy for every word
        return Memory(values, self.score.keys(cells), mean, veil)

    def start(self, memory: Memory, captions: int) -> State:
        first = self.initial(F.layer_norm(memory.mean, (self.width,))).to(self.exact).tanh()
        return State(*first.expand(-1, captions, -1).chunk(2, dim=-1))

    def embed(self, tokens: Tensor, copies: int = 1) -> Word:
        """Tokens with any axes. Runs of `copies` along the first share their dropout."""
        e = self.dropout(self.embedding(tokens), copies)
        query = self.word_query(e) if self.word_query else e.new_zeros(*tokens.shape, 1)
        return Word(e, self.lstm_word(e), query)

    def attend(self, memory: Memory, query: Tensor, position: Tensor, readout: Readout) -> Glance:
        """Look at the image."""
        logits = self.score(query, memory.keys) + self.window(query, position) + memory.veil
        log_alpha = logits.log_softmax(-1, dtype=self.exact)
        pick = readout(log_alpha, position)
        gate = torch.ones_like(pick.log_prob)
        return Glance(pick.read(memory.values), log_alpha, pick.weights, pick.log_prob, gate)

    def advance(self, state: State, gates: Tensor) -> State:
        """Move the LSTM on by one word, given the sum of its inputs' products (B, N, 4 H)."""
        i, f, g, o = gates.to(self.exact).chunk(4, dim=-1)
        carry = f.sigmoid() * state.carry + i.sigmoid() * g.tanh()
        return State(o.sigmoid() * carry.tanh(), carry)

    def step(
        self, memory: Memory, state: State, word: Word, position: Tensor, readout: Readout
    ) -> tuple[State, Glance]:
        """Both halves, for one word."""
        raise NotImplementedError

    def along(
        self, memory: Memory, words: Word, packing: Packing, readout: Readout
    ) -> tuple[Tensor, Glance]:
        """Both halves, for captions that are known. Returns h and the glance, as rows."""
        raise NotImplementedError

    def emit(self, embedding: Tensor, hidden: Tensor, context: Tensor, copies: int = 1) -> Tensor:
        """What `output` maps to the next word's logits, for any leading axes."""
        raise NotImplementedError

    def next_word(
        self, memory: Memory, state: State, token: Tensor, t: int, readout: Readout
    ) -> tuple[State, Glance, Tensor]:
        """After `token` (B, N), the log-probabilities (B, N, V) of word number `t`."""
        word = self.embed(token)
        state, glance = self.step(memory, state, word, torch.full_like(token, t), readout)
        logits = self.output(self.emit(word.embedding, state.hidden, glance.context))
        return state, glance, logits.log_softmax(-1, dtype=self.exact)

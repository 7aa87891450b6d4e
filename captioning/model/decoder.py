"""The LSTM that writes a caption while attending over the cells (Xu et al. 2015, section 3.1).

    h_0, c_0 = f_init(mean_i a_i)
    alpha    = softmax_i score(h, a_i)
    z        = sigmoid(f_beta(h)) * read(alpha, a)
    h, c     = LSTM([e, z], h, c)
    p(word)  = softmax(L_o tanh(e + L_h h + L_z z))

Teacher forcing and beam search are two callers of the same five methods. Tensors are
(B, N, ...), for N captions of each of B images, so an image's cells are never copied.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.attention.intra import IntraAttention
from captioning.attention.readouts import Readout
from captioning.attention.scores import SCORES, Sizes, Uniform
from captioning.attention.windows import WINDOWS
from captioning.config import Config, known
from captioning.model.layers import Dropout, LoopLinear, Output


@dataclass(frozen=True)
class Memory:
    """What stays the same from word to word."""

    values: Tensor  # (B, L, D)
    keys: Tensor  # (B, L, ...)
    from_hidden: Callable[[Tensor], Tensor]  # the LSTM's two products inside the loop
    from_context: Callable[[Tensor], Tensor]

    def __getitem__(self, images: Any) -> "Memory":
        return replace(self, values=self.values[images], keys=self.keys[images])


class State(NamedTuple):
    hidden: Tensor  # (B, N, H)
    cell: Tensor  # (B, N, H)


class Word(NamedTuple):
    """The previous word, with its products that need no state."""

    embedding: Tensor
    gates: Tensor
    query: Tensor


class Glance(NamedTuple):
    """One look at the image."""

    context: Tensor  # (B, N, D), gated
    log_alpha: Tensor  # (B, N, L)
    weights: Tensor  # (B, N, L)
    gate: Tensor  # (B, N)


class Trace(NamedTuple):
    """Captions, with all that went into each word. Values outside the mask are zero."""

    tokens: Tensor  # (B, N, T), the end token included
    mask: Tensor  # (B, N, T)
    log_prob: Tensor  # (B, N, T), of each token
    mean_log_prob: Tensor  # (B, N, T), over the vocabulary
    log_alpha: Tensor  # (B, N, T, L), where it would look
    weights: Tensor  # (B, N, T, L), what it took
    gate: Tensor  # (B, N, T)

    @property
    def entropy(self) -> Tensor:
        """(B, N, T), of the attention, in nats."""
        return -(self.log_alpha.exp() * self.log_alpha).sum(-1)


class Cells(nn.Module):
    """Evens out the CNN's sparse features, projects them, and adds where each cell lies."""

    places: Tensor

    def __init__(self, features: int, width: int, side: int, dropout: float, gain: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.project = nn.Linear(features, width)
        self.norm = nn.LayerNorm(width)
        self.place = nn.Linear(2, width, bias=False)
        line = torch.linspace(-1, 1, side)
        self.register_buffer("places", torch.cartesian_prod(line, line))  # (L, 2)
        self.norm.weight.data *= gain
        self.place.weight.data *= gain

    def forward(self, features: Tensor) -> Tensor:
        # The square root, at unit RMS. Every encoder ends in a ReLU, so nothing is negative.
        # The tiny constant keeps zeros off the slow path of a CPU's square root.
        scale = 1 / (features.mean(-1, keepdim=True) + 1e-6)
        even = (features * scale).add_(1e-30).sqrt_()
        even = self.dropout(even)
        # Uncentred, the part that all cells share swamps the updates, and learning is far slower.
        even -= even.mean(-1, keepdim=True)
        return self.norm(self.project(even)) + self.place(self.places)


class Decoder(nn.Module):
    def __init__(self, config: Config, words: int, grid: tuple[int, ...]) -> None:
        """`config` is resolved, and `grid` is the encoder's (rows, columns, features)."""
        super().__init__()
        side, _, features = grid
        hidden, embedding = known(config.hidden_size), known(config.embedding_size)
        width = hidden if config.project_cells else features
        sizes = Sizes(hidden, width, known(config.attention_size), side * side)
        control = config.attention in ("none", "random")
        score = Uniform if control else SCORES[config.score]

        cell_dropout = known(config.cell_dropout)
        self.cells: nn.Module = Dropout(cell_dropout)
        if config.project_cells:
            self.cells = Cells(features, hidden, side, cell_dropout, score.cell_gain)
        self.intra: nn.Module = nn.Identity()
        if config.intra:
            between = SCORES[config.intra_score]
            self.intra = IntraAttention(between, width, config.intra_heads, sizes.cells)
        self.initial = nn.Linear(width, 2 * hidden)

        self.embedding = nn.Embedding(words, embedding)
        self.word_query = nn.Linear(embedding, hidden, bias=False) if config.project_word else None
        self.score = score(sizes)
        window = WINDOWS["global" if control else config.window]
        self.window = window(hidden, side, config.window_radius)
        self.gate = nn.Linear(hidden, 1)

        self.lstm_word = nn.Linear(embedding, 4 * hidden)
        self.lstm_hidden = LoopLinear(hidden, 4 * hidden)
        self.lstm_context = LoopLinear(width, 4 * hidden)

        self.dropout = Dropout(known(config.dropout))
        self.deep_word = nn.Linear(embedding, embedding) if config.project_word else nn.Identity()
        self.deep_state = nn.Linear(hidden + width, embedding)
        self.output = Output(embedding, words)

        nn.init.normal_(self.embedding.weight, std=0.5)
        nn.init.ones_(self.gate.bias)  # mostly open, so that the image counts from the first step
        self.lstm_word.bias.data[hidden : 2 * hidden] += 1.5  # slow to forget the first state
        nn.init.uniform_(self.output.weight, -2 * embedding**-0.5, 2 * embedding**-0.5)

    def prepare(self, features: Tensor) -> Memory:
        """(B, L, features), once per image."""
        values = self.intra(self.cells(features.to(self.initial.weight.dtype)))
        keys = self.score.keys(values)
        return Memory(values, keys, self.lstm_hidden.unroll(), self.lstm_context.unroll())

    def start(self, memory: Memory, captions: int) -> State:
        mean = memory.values.mean(1, keepdim=True)
        first = self.initial(F.layer_norm(mean, mean.shape[-1:])).tanh()
        return State(*first.expand(-1, captions, -1).chunk(2, dim=-1))

    def embed(self, tokens: Tensor, copies: int = 1) -> Word:
        """Tokens with any axes. Runs of `copies` along the first share their dropout."""
        e = self.dropout(self.embedding(tokens), copies)
        query = self.word_query(e) if self.word_query else e.new_zeros(*tokens.shape, 1)
        return Word(e, self.lstm_word(e), query)

    def step(
        self, memory: Memory, state: State, word: Word, t: int, readout: Readout
    ) -> tuple[State, Glance]:
        """Look at the image, and move the LSTM on by one word."""
        query = state.hidden + word.query
        logits = self.score(query, memory.keys) + self.window(query, t)
        log_alpha = logits.log_softmax(-1, dtype=self.gate.weight.dtype)  # never in bf16
        pick = readout(log_alpha)
        gate = self.gate(state.hidden).sigmoid()
        context = gate * pick.read(memory.values)

        gates = word.gates + memory.from_hidden(state.hidden) + memory.from_context(context)
        i, f, g, o = gates.chunk(4, dim=-1)
        cell = f.sigmoid() * state.cell + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
        return State(hidden, cell), Glance(context, log_alpha, pick.weights, gate[..., 0])

    def emit(self, embedding: Tensor, hidden: Tensor, context: Tensor, copies: int = 1) -> Tensor:
        """The deep output layer, for any leading axes. `output` maps the result to words."""
        mixed = self.deep_word(embedding) + self.deep_state(torch.cat([hidden, context], dim=-1))
        return self.dropout(mixed.tanh(), copies)

"""The decoder interface, and the attention that every decoder shares.

    memory                   = prepare(features)          once for each image
    state                    = start(memory, N)
    state, logits, attention = step(memory, state, previous word, position, readout)

`step` defines a decoder. Teacher forcing, sampling and beam search are loops over it, and treat
the state as an opaque tree of tensors. Tensors are (B, N, ...), for N captions of each of B
images, so an image's cells are never copied.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Expected, Readout
from captioning.model.attention.scores import MASKED, IntraAttention, Sizes, Uniform, find_score
from captioning.model.attention.windows import find_window
from captioning.model.layers import Cells, Dropout, shared_dropout
from captioning.model.teacher_forcing import Packing, Trace, teacher_force
from captioning.system.devices import for_products


class Memory(NamedTuple):
    """What a decoder knows of the images. It stays the same from word to word."""

    values: Tensor  # (B, L, D), what can be read; with a sentinel, L + 1
    keys: Tensor  # (B, L, ...), for the score
    mean: Tensor  # (B, 1, D), of the visible cells; zeros under --blind-start
    mask: Tensor | None  # (B, L), the visible cells, unless all are
    extra: Any = None  # a subclass's own: any tree of (B, ...) tensors


class AttentionOutput(NamedTuple):
    """One look at the image. With a sentinel, the L cells are followed by looking nowhere."""

    context: Tensor  # (B, N, D), what was read
    log_alpha: Tensor  # (B, N, L), the attention distribution
    weights: Tensor  # (B, N, L): alpha for soft attention, one-hot for hard
    log_pick: Tensor  # (B, N), the log-probability of the cell picked; zero for soft attention
    gate: Tensor  # (B, N), by which the context was multiplied; it is only logged


class LstmState(NamedTuple):
    hidden: Tensor  # (B, N, H)
    cell_state: Tensor  # (B, N, H)


class Sentinel(nn.Module):
    """The choice to look nowhere (Lu et al. 2017): one more logit, and a learnt cell to read."""

    def __init__(self, query_size: int, inner: int, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(query_size, inner), nn.Tanh(), nn.Linear(inner, 1))
        self.cell = nn.Parameter(torch.zeros(width))

    def forward(self, query: Tensor, logits: Tensor) -> Tensor:
        """(B, N, L) -> (B, N, L + 1)."""
        # It starts low and moves slowly. Otherwise it wins before the cells have been learnt, and
        # they then get no gradient.
        nowhere = 0.1 * self.score(query) - 2
        return torch.cat([logits, nowhere.to(logits.dtype)], dim=-1)


class Decoder(nn.Module):
    """A subclass writes `step`, and `start` too unless its state is an LSTM's."""

    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__()
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.width = width = hidden if settings.project_cells else grid.depth
        sizes = Sizes(hidden, width, settings.attention_size, grid.rows * grid.columns)
        control = settings.attention in ("none", "random")
        score = Uniform if control else find_score(settings.score)
        window = find_window("global" if control else settings.window)

        self.cells: nn.Module = Dropout(settings.cell_dropout)
        if settings.project_cells:
            self.cells = Cells(grid, hidden, settings.cell_dropout, score.cell_gain)
        self.intra: IntraAttention | None = None
        if settings.intra:
            between = find_score(settings.intra_score, "--intra-score")
            self.intra = IntraAttention(between, width, settings.intra_heads, sizes.cells)
        self.blind_start = settings.blind_start
        self.initial = nn.Linear(width, 2 * hidden)

        self.embedding = nn.Embedding(words, embedding)
        self.word_query = nn.Linear(embedding, hidden, False) if settings.project_word else None
        self.score = score(sizes)
        self.window = window(hidden, grid.rows, grid.columns, settings.window_radius)
        self.sentinel: Sentinel | None = None
        if settings.sentinel and not control:
            self.sentinel = Sentinel(hidden, sizes.inner, width)
        self.dropout = Dropout(settings.dropout)

    @property
    def dtype(self) -> torch.dtype:
        """The weights' type. States and softmaxes keep it when products are in bf16."""
        return self.initial.weight.dtype

    @classmethod
    def scores_every_cell(cls) -> bool:
        """Whether one pass gives p(word | cell) for all cells, which `vimco` and `exact` need."""
        return False

    def prepare(self, features: Tensor, visible: Tensor | None = None) -> Memory:
        """From the encoder's (B, ..., depth). Only the `visible` cells, (L,) or (B, L), count."""
        projected = isinstance(self.cells, Cells)  # which converts half precision piece by piece
        cells = self.cells(features.flatten(1, -2).to(features.dtype if projected else self.dtype))
        mask = None if visible is None else visible.to(cells.device).expand(cells.shape[:2])
        if self.intra:
            cells = self.intra(cells, mask)
        if self.blind_start:
            mean = torch.zeros_like(cells[:, :1])
        elif mask is None:
            mean = cells.mean(1, keepdim=True)
        else:
            mean = (cells * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
        values = cells
        if self.sentinel:
            values = torch.cat([cells, self.sentinel.cell.expand(len(cells), 1, -1)], dim=1)
        # Cast once here, or autocast would make a copy for every word.
        return Memory(for_products(values), self.score.keys(cells), mean, mask)

    def start(self, memory: Memory, captions: int) -> Any:
        """The state before the first word. Here, ``h, c = tanh(W layer_norm(mean cell))``."""
        first = self.initial(F.layer_norm(memory.mean, (self.width,))).to(self.dtype).tanh()
        return LstmState(*first.expand(-1, captions, -1).chunk(2, dim=-1))

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        """From the previous `word` (B, N) to the new state, logits (B, N, V) and attention.

        `position` (B, N) counts words from 0. Every tensor in the state is (B, N, ...).
        """
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def embed(self, word: Tensor) -> Tensor:
        return self.dropout(self.embedding(word))

    def query(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        """``h + W e``: the state, and the previous word."""
        return hidden + self.word_query(embedding) if self.word_query else hidden

    def attend(
        self,
        memory: Memory,
        query: Tensor,
        position: Tensor,
        readout: Readout,
        bias: Tensor | float = 0,
    ) -> AttentionOutput:
        """``alpha = softmax(score + window + bias)``, and what `readout` takes from it."""
        logits = self.score(query, memory.keys) + self.window(query, position) + bias
        if memory.mask is not None:
            logits = logits.where(memory.mask[:, None], MASKED)
        if self.sentinel:
            logits = self.sentinel(query, logits)
        log_alpha = logits.log_softmax(-1, dtype=self.dtype)
        pick = readout(log_alpha, position)
        context, gate = pick.read(memory.values), torch.ones_like(pick.log_prob)
        return AttentionOutput(context, log_alpha, pick.weights, pick.log_prob, gate)

    def forward(
        self,
        features: Tensor,
        tokens: Tensor,
        readout: Readout | None = None,
        copies: int = 1,
        visible: Tensor | None = None,
    ) -> Trace:
        """Teacher forcing along `tokens` (B, N, T), by default with soft attention.

        Each caption is run `copies` times, in adjacent slots, under one dropout mask.
        """
        packing = Packing(tokens.cpu(), features.device, copies)
        memory = self.prepare(features, visible)
        with shared_dropout(self, copies):
            return teacher_force(self, memory, packing, readout or Expected())


def initialise_words(embedding: nn.Embedding, output: nn.Linear) -> None:
    """The scales at which the built-in decoders' word vectors learn fastest."""
    nn.init.normal_(embedding.weight, std=0.5)
    bound = 2 * output.in_features**-0.5
    nn.init.uniform_(output.weight, -bound, bound)

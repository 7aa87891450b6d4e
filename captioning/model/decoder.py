"""The decoder interface, and the layers that every decoder shares.

    memory                   = prepare(features)          once for each image
    state                    = start(memory, N)
    state, logits, attention = step(memory, state, previous word, position, readout)

`step` defines a decoder. Teacher forcing, sampling and beam search are loops over it. They never
look inside the state, which may be any nesting of tensors. Tensors are (B, N, ...), for N captions
of each of B images, so that an image's captions can share its cells without copying them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Expected, Readout
from captioning.model.attention.scores import (
    CPU_BLOCK,
    MASKED,
    IntraAttention,
    Sizes,
    Uniform,
    find_score,
)
from captioning.model.attention.sentinel import Sentinel
from captioning.model.attention.windows import find_window
from captioning.model.dropout import Dropout, SharedDropout
from captioning.model.teacher_forcing import Trace, teacher_force
from captioning.system.devices import for_products
from captioning.system.errors import CaptioningError


class Memory(NamedTuple):
    """What a decoder knows of the images. It stays the same from word to word."""

    values: Tensor  # (B, L, D), the cells as they are read; a sentinel makes it L + 1
    keys: Tensor  # (B, L, ...), the cells as the attention score sees them
    mean: Tensor  # (B, 1, D), of the visible cells; zeros under --blind-start
    mask: Tensor | None  # (B, L), true for the visible cells; None if all are visible
    extra: Any = None  # for a subclass's use: any nesting of (B, ...) tensors
    votes: Any = None  # (B, L, V), each cell's distribution over the words, for the marginal


class AttentionOutput(NamedTuple):
    """The attention for one word. A sentinel adds a last entry to the L cells."""

    context: Tensor  # (B, N, D), what was read
    log_alpha: Tensor  # (B, N, L), the attention distribution
    weights: Tensor  # (B, N, L): alpha for soft attention, one-hot for hard
    log_pick: Tensor  # (B, N), the log-probability of the cell picked; zero for soft attention
    gate: Tensor  # (B, N), by which the context was multiplied; it is only logged
    # (B, N, H), the decoder's state for `Trace.hidden`, if the decoder offers it. It must not
    # depend on this word's cell, or a baseline that is learnt from it would bias the gradient.
    hidden: Tensor | None = None


class CellLogProbs(NamedTuple):
    """Captions, with each word's log-probability given each cell. Zero outside the mask."""

    tokens: Tensor  # (B, N, T)
    mask: Tensor  # (B, N, T)
    log_prob: Tensor  # (B, N, T, L), the token's log-probability, had that cell been read
    mean_log_prob: Tensor  # (B, N, T, L), the mean over the vocabulary, for label smoothing
    log_alpha: Tensor  # (B, N, T, L), the log of the attention distribution
    drawn: Tensor  # (B, N, T, K), cells sampled from alpha
    hidden: Tensor | None = None  # (B, N, T, H), as in `Trace`

    @property
    def posterior(self) -> Tensor:
        """(B, N, T, L): ``alpha_i p(word | i) / p(word)``, the cell that a word came from."""
        return (self.log_alpha + self.log_prob).softmax(-1)

    def as_trace(self, log_prob: Tensor, mean_log_prob: Tensor) -> Trace:
        """Makes a `Trace`, given each word's values (B, N, T) as combined over the cells."""
        ones = self.mask.to(log_prob.dtype)
        words = log_prob * ones, mean_log_prob * ones
        attention = self.log_alpha, self.log_alpha.exp() * ones[..., None], 0 * ones, ones
        return Trace(self.tokens, self.mask, *words, *attention, self.hidden)


class LstmState(NamedTuple):
    hidden: Tensor  # (B, N, H)
    cell_state: Tensor  # (B, N, H)


class Decoder(nn.Module):
    """The base of all decoders. A subclass writes `step`, and `start` if it has no LSTM."""

    output: nn.Module  # L_o, from the deep output to the words' logits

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
        self.dropout = SharedDropout(settings.dropout)

    def prepare(self, features: Tensor, visible: Tensor | None = None) -> Memory:
        """Computes all that depends on the images alone, from their features (B, ..., depth).

        If `visible` is given, as (L,) or (B, L), the decoder can see only those cells.
        """
        cells = features.flatten(1, -2)
        if not isinstance(self.cells, Cells):  # which converts them a few images at a time
            cells = cells.to(self.initial.weight.dtype)
        cells = self.cells(cells)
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

    def prepare_for(
        self, readout: Readout, features: Tensor, visible: Tensor | None = None
    ) -> Memory:
        """Calls `prepare`, and adds anything else that `step` needs under this read-out."""
        if readout.mixes_words and not self.gives_cell_log_probs():
            raise CaptioningError(
                f"--readout marginal needs p(word | cell) for every cell, which "
                f"{type(self).__name__} does not give. Only votes with its built-in step does. "
                "Choose another read-out, such as expected or argmax."
            )
        return self.prepare(features, visible)

    def start(self, memory: Memory, captions: int) -> Any:
        """Returns the state before the first word: ``h, c = tanh(W layer_norm(mean cell))``."""
        first = self.initial(F.layer_norm(memory.mean, (self.width,))).type_as(memory.mean).tanh()
        return LstmState(*first.expand(-1, captions, -1).chunk(2, dim=-1))

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        """Takes the previous `word` (B, N). Returns the new state, logits (B, N, V) and attention.

        `position` (B, N) counts words from 0. Every tensor in the state is (B, N, ...).
        """
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    @classmethod
    def gives_cell_log_probs(cls) -> bool:
        """Whether the decoder can give p(word | cell) for every cell, by `cell_log_probs`.

        The estimators `vimco` and `exact`, the marginal read-out and the posterior all need that.
        """
        return False

    def cell_log_probs(
        self,
        features: Tensor,
        tokens: Tensor,
        draws: int = 0,
        visible: Tensor | None = None,
        shared_draws: bool = False,
    ) -> CellLogProbs:
        """Returns p(word | cell) for every word and cell, and samples `draws` cells a word."""
        raise NotImplementedError(f"{type(self).__name__} does not give p(word | cell)")

    def embed(self, word: Tensor) -> Tensor:
        return self.dropout(self.embedding(word))

    def query(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        """``h + W e``: the attention's query, made of the state and the previous word."""
        return hidden + self.word_query(embedding) if self.word_query else hidden

    def distribution(
        self, memory: Memory, query: Tensor, position: Tensor, bias: Tensor | float = 0
    ) -> Tensor:
        """``log alpha = log_softmax(score + window + bias)``, (B, N, L)."""
        logits = self.score(query, memory.keys) + self.window(query, position) + bias
        if memory.mask is not None:
            logits = logits.where(memory.mask[:, None], MASKED)
        if self.sentinel:
            logits = self.sentinel(query, logits)
        return logits.log_softmax(-1, dtype=memory.mean.dtype)

    def attend(
        self,
        memory: Memory,
        query: Tensor,
        position: Tensor,
        readout: Readout,
        bias: Tensor | float = 0,
    ) -> AttentionOutput:
        """Computes the attention distribution, and reads the cells by `readout`."""
        log_alpha = self.distribution(memory, query, position, bias)
        pick = readout(log_alpha, position)
        context, gate = pick.read(memory.values), torch.ones_like(pick.log_prob)
        return AttentionOutput(context, log_alpha, pick.weights, pick.log_prob, gate)

    def forward(
        self,
        features: Tensor,
        tokens: Tensor,
        readout: Readout | None = None,
        samples: int = 1,
        visible: Tensor | None = None,
    ) -> Trace:
        """Teacher forcing along `tokens` (B, N, T), by default with soft attention.

        Each caption is run `samples` times with the same dropout mask. Its runs are adjacent on the
        second axis of the result, which is (B, N x samples, T).
        """
        readout, tokens = readout or Expected(), tokens.repeat_interleave(samples, dim=1)
        memory = self.prepare_for(readout, features, visible)
        state = self.start(memory, tokens.shape[1])
        with self.dropout.shared(samples):
            return self.teacher_force(memory, state, tokens, readout)

    def teacher_force(self, memory: Memory, state: Any, tokens: Tensor, readout: Readout) -> Trace:
        """The loop over `step`. A subclass may compute the same trace in a faster way."""
        return teacher_force(self.step, memory, state, tokens, readout)


class Cells(nn.Module):
    """Normalises the encoder's features, projects them, and adds each cell's position."""

    places: Tensor

    def __init__(self, grid: Grid, width: int, dropout: float, gain: float) -> None:
        super().__init__()
        self.normalise = grid.normalise
        self.dropout = Dropout(dropout)
        self.project = nn.Linear(grid.depth, width)
        self.norm = nn.LayerNorm(width)
        self.place = nn.Linear(2, width, bias=False)
        lines = (torch.linspace(-1, 1, side) for side in (grid.rows, grid.columns))
        self.register_buffer("places", torch.cartesian_prod(*lines))  # (L, 2)
        self.norm.weight.data *= gain
        self.place.weight.data *= gain

    def forward(self, features: Tensor) -> Tensor:
        """(B, L, D) -> (B, L, width)."""
        # The features are large, so a CPU takes a few images at a time, which fit in its cache.
        images = 1 + CPU_BLOCK // (2 * features[0].numel()) if features.is_cpu else len(features)
        x = self.project(torch.cat([self.standardise(block) for block in features.split(images)]))
        return self.norm(x.type_as(self.norm.weight)) + self.place(self.places)

    def standardise(self, features: Tensor) -> Tensor:
        x = self.dropout(self.normalise(features.type_as(self.norm.weight)))
        # Without centring, the part that all cells share dominates the updates and slows learning.
        return for_products(x - x.mean(-1, keepdim=True))


@torch.no_grad()
def initialise(decoder: Any, lstm_inputs: Sequence[int]) -> None:
    """Initialises a built-in decoder's LSTM, embedding and output layer so that it learns quickly.

    The weights for each of the LSTM's inputs are scaled as a separate linear layer's would be.
    torch's LSTM has two biases that do the same job, so the second is frozen at zero.
    """
    w_ih, w_hh, b_ih, b_hh = decoder.lstm.parameters()
    blocks = (*w_ih.split(list(lstm_inputs), dim=1), w_hh, b_ih)
    for block, fan_in in zip(blocks, (*lstm_inputs, w_hh.shape[1], lstm_inputs[0]), strict=True):
        block.uniform_(-(fan_in**-0.5), fan_in**-0.5)
    b_ih.chunk(4)[1].add_(1.5)  # an open forget gate lets the first state reach later words
    b_hh.requires_grad_(False).zero_()
    decoder.embedding.weight.mul_(0.5)
    decoder.output.weight.mul_(2)

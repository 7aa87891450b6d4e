"""The default decoder: step first and then attend (Luong et al. 2015), and let each cell vote.

    h, c        = LSTM(e, h, c)
    alpha       = softmax_i score(h + W e, a_i)
    g           = L_o tanh(L_e e + L_h h)           what the sentence so far suggests
    u_i         = L_o tanh(L_a a_i)                 what cell i suggests
    p(word)     = softmax(g + read(alpha, u))

What was read is not fed back, so a choice of cell affects one word alone. This departs from
Xu et al. As L_o is linear, the cells are read before it, and it runs once on the sum.

With a sentinel, looking nowhere reads one learnt vote. Lu et al. read the LSTM's memory there,
which g already does.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from captioning.config.settings import DecoderSettings
from captioning.data.vocabulary import PAD
from captioning.encoders.encoder import Grid
from captioning.model.attention import readouts
from captioning.model.attention.readouts import Expected, Readout
from captioning.model.decoder import AttentionOutput, Decoder, LstmState, Memory, initialise_words
from captioning.model.layers import Linear, initialise_lstm, linear, shared_dropout
from captioning.model.teacher_forcing import Packing, Trace, target_log_probs
from captioning.system.devices import full_precision, has_bf16


class CellLogProbs(NamedTuple):
    """Captions, with each word's log-probability given each cell. Zero outside the mask."""

    tokens: Tensor  # (B, N, T)
    mask: Tensor  # (B, N, T)
    log_prob: Tensor  # (B, N, T, L), of the token, had that cell been read
    mean_log_prob: Tensor  # (B, N, T, L), over the vocabulary
    log_alpha: Tensor  # (B, N, T, L)
    drawn: Tensor  # (B, N, T, K), cells drawn from alpha

    @property
    def posterior(self) -> Tensor:
        """(B, N, T, L): ``alpha_i p(word | i) / p(word)``, the cell that a word came from."""
        return (self.log_alpha + self.log_prob).softmax(-1)

    def as_trace(self, log_prob: Tensor, mean_log_prob: Tensor) -> Trace:
        """With one figure (B, N, T) for each word, made from those of its cells."""
        ones = self.mask.to(log_prob.dtype)
        words = log_prob * ones, mean_log_prob * ones
        alpha = self.log_alpha.exp() * ones[..., None]
        return Trace(self.tokens, self.mask, *words, self.log_alpha, alpha, 0 * ones, ones)


class Votes(Decoder):
    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__(settings, words, grid)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.lstm = nn.LSTM(embedding, hidden, device="meta").to_empty(device="cpu")
        initialise_lstm(self.lstm, (embedding,))
        self.deep_word = Linear(embedding, embedding) if settings.project_word else nn.Identity()
        self.deep_state = Linear(hidden, embedding)
        self.deep_cell = Linear(self.width, embedding)
        self.output = Linear(embedding, words)
        initialise_words(self.embedding, self.output)

    def prepare(self, features: Tensor, visible: Tensor | None = None) -> Memory:
        memory = super().prepare(features, visible)
        return memory._replace(values=self.dropout(self.deep_cell(memory.values).tanh()))

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        e = self.embed(word)
        one_word_each = PackedSequence(e.flatten(0, 1), torch.tensor([word.numel()]))
        _, state = self.recur(one_word_each, state)
        attention = self.attend(memory, self.query(state.hidden, e), position, readout)
        return state, self.output(self.suggest(e, state.hidden) + attention.context), attention

    def recur(self, words: PackedSequence, state: LstmState) -> tuple[PackedSequence, LstmState]:
        """Advance the LSTM over the words of B x N captions."""
        self.lstm.train(self.training or torch.is_grad_enabled())  # cuDNN's backward needs it
        first = tuple(x.flatten(0, 1)[None].contiguous() for x in state)
        # On a GPU the LSTM stays in fp32. oneDNN's fails in bf16 on processors that lack it.
        in_bf16 = words.data.is_cpu and has_bf16(words.data.device)
        with nullcontext() if in_bf16 else full_precision(words.data):
            hidden, last = self.lstm(words, first)
        return hidden, LstmState(*(x.view(state.hidden.shape).to(self.dtype) for x in last))

    def suggest(self, e: Tensor, hidden: Tensor) -> Tensor:
        """The sentence's own vote, before L_o."""
        return self.dropout((self.deep_word(e) + self.deep_state(hidden)).tanh())

    # What follows computes whole captions at once, and is tested against the loop over `step`.

    _original_step = step

    @classmethod
    def scores_every_cell(cls) -> bool:
        return cls.step is cls._original_step

    def forward(
        self,
        features: Tensor,
        tokens: Tensor,
        readout: Readout | None = None,
        copies: int = 1,
        visible: Tensor | None = None,
    ) -> Trace:
        if self.step != self._original_step:
            return super().forward(features, tokens, readout, copies, visible)
        packing = Packing(tokens.cpu(), features.device, copies)
        _, suggested, attention = self._all_words(features, packing, readout, copies, visible)
        logits = self.output(suggested + attention.context)
        return packing.trace(*target_log_probs(logits, packing.targets), *attention[1:])

    def cell_log_probs(
        self,
        features: Tensor,
        tokens: Tensor,
        draws: int = 0,
        visible: Tensor | None = None,
        shared_draws: bool = False,
    ) -> CellLogProbs:
        """p(word | cell) for every word and cell, and `draws` cells drawn for each word.

        Each cell costs a row of the output layer. With `shared_draws`, an image's words share
        their random numbers and so draw fewer different cells, and only those need be computed.
        """
        packing = Packing(tokens.cpu(), features.device)
        votes, suggested, attention = self._all_words(features, packing, None, 1, visible)
        needed = torch.ones_like(votes[..., 0], dtype=torch.bool)  # (B, L)
        if shared_draws:
            drawn = readouts.draw_shared(attention.log_alpha, draws, packing.images, len(votes))
            needed = ~needed
            needed[packing.images[:, None], drawn] = True
        else:
            drawn = readouts.draw(attention.log_alpha, draws)

        if features.is_cpu:
            tables = self._image_by_image(suggested, votes, needed, packing)
        else:  # a GPU is faster with all cells in a few large operations
            g, u = self.output(packing.by_image(suggested)), linear(votes, self.output.weight)
            by_image = pair_log_probs(g, u, packing.by_image(packing.targets))
            tables = [packing.from_images(table) for table in by_image]
        columns = map(packing.padded, (*tables, attention.log_alpha, drawn))
        return CellLogProbs(packing.tokens, packing.tokens != PAD, *columns)

    def _all_words(
        self,
        features: Tensor,
        packing: Packing,
        readout: Readout | None,
        copies: int,
        visible: Tensor | None,
    ) -> tuple[Tensor, Tensor, AttentionOutput]:
        """The cells' votes (B, L, E), and as rows, the sentence's votes and the attention."""
        with shared_dropout(self, copies):
            e = packing.real(self.embed(packing.previous))
        own = self.prepare(features, visible)
        memory = packing.spread(own)
        state = self.start(memory, packing.slots.shape[1])
        hidden = packing.through(lambda words: self.recur(words, state)[0], e).to(self.dtype)
        query, position = map(packing.by_image, (self.query(hidden, e), packing.positions))
        attention = self.attend(memory, query, position, readout or Expected())
        with shared_dropout(self, copies):
            suggested = self.suggest(e, hidden)
        return own.values, suggested, AttentionOutput(*map(packing.from_images, attention))

    def _image_by_image(
        self, suggested: Tensor, votes: Tensor, needed: Tensor, packing: Packing
    ) -> list[Tensor]:
        """`pair_log_probs` as rows (R, L), for the `needed` cells alone. The others get zero."""
        order = packing.images.argsort(stable=True)
        words = packing.images.bincount(minlength=len(votes)).tolist()
        g = self.output(suggested[order]).split(words)
        u = linear(votes[needed], self.output.weight).split(needed.sum(1).tolist())
        tables = []
        for *parts, cells in zip(g, u, packing.targets[order].split(words), needed, strict=True):
            table = torch.stack(pair_log_probs(*parts))
            blank = table.new_zeros(*table.shape[:2], len(cells))
            tables.append(blank.index_copy(2, cells.nonzero()[:, 0], table))
        return list(torch.cat(tables, dim=1)[:, order.argsort()])


def pair_log_probs(g: Tensor, u: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`target_log_probs` of the logits ``g_m + u_l``, for every m and l, without forming them.

    (..., M, V), (..., L, V), (..., M) -> (..., M, L). The normalisers are ``exp(g) @ exp(u).T``.
    """
    dtype = torch.promote_types(g.dtype, torch.float32)
    with full_precision(g):
        g, u = g.log_softmax(-1, dtype=dtype), u.log_softmax(-1, dtype=dtype)
        log_z = (g.exp() @ u.exp().mT).clamp(min=1e-30).log()
    of_cells = u.take_along_dim(targets[..., None, :], dim=-1).mT
    target = g.gather(-1, targets[..., None]) + of_cells
    return target - log_z, g.mean(-1)[..., None] + u.mean(-1)[..., None, :] - log_z

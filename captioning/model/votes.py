"""The default decoder: step first and then attend (Luong et al. 2015), and let each cell vote.

    h, c        = LSTM(e, h, c)
    alpha       = softmax_i score(h + W e, a_i)
    g           = L_o tanh(L_e e + L_h h)           what the sentence so far suggests
    u_i         = L_o tanh(L_a a_i)                 what cell i suggests
    p(word)     = softmax(g + read(alpha, u))

What was read is not fed back, so a choice of cell affects one word alone, and all the words of a
known caption can attend at once. This departs from Xu et al. As L_o is linear, the cells are read
before it, and it runs once on the sum.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import DecoderSettings
from captioning.data.vocabulary import PAD, START
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Expected, Readout, draw, draw_shared
from captioning.model.decoder import AttentionOutput, Decoder, LstmState, Memory, initialise
from captioning.model.teacher_forcing import Trace, word_log_probs
from captioning.system.devices import full_precision, has_bf16

TINY = 1e-30  # a probability that stands for zero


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
    output: nn.Linear

    def __init__(self, settings: DecoderSettings, words: int, grid: Grid) -> None:
        super().__init__(settings, words, grid)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.lstm = nn.LSTM(embedding, hidden, batch_first=True)
        self.deep_word = nn.Linear(embedding, embedding) if settings.project_word else nn.Identity()
        self.deep_state = nn.Linear(hidden, embedding)
        self.deep_cell = nn.Linear(self.width, embedding)
        self.output = nn.Linear(embedding, words)
        initialise(self, (embedding,))

    def prepare(self, features: Tensor, visible: Tensor | None = None) -> Memory:
        memory = super().prepare(features, visible)
        return memory._replace(values=self.dropout(self.deep_cell(memory.values).tanh()))

    def prepare_for(
        self, readout: Readout, features: Tensor, visible: Tensor | None = None
    ) -> Memory:
        memory = self.prepare(features, visible)
        if not readout.mixes_words:
            return memory
        return memory._replace(votes=F.linear(memory.values, self.output.weight).softmax(-1))

    def read_words(self, words: Tensor, state: LstmState) -> tuple[Tensor, Tensor, LstmState]:
        """From `words` (B, N, T) to the queries (B, N, T, H), and g before L_o (B, N, T, E)."""
        e = self.embed(words)
        first = tuple(x.flatten(0, 1)[None].contiguous() for x in state)
        self.lstm.train(self.training or torch.is_grad_enabled())  # cuDNN's backward needs it
        # Under autocast, cuDNN would take fp16, and oneDNN fails unless the processor has bf16.
        with nullcontext() if e.is_cpu and has_bf16(e.device) else full_precision(e):
            h, last = self.lstm(e.flatten(0, 1), first)
        h = h.unflatten(0, words.shape[:2])
        suggested = self.dropout((self.deep_word(e) + self.deep_state(h)).tanh())
        state = LstmState(*(x.view(state.hidden.shape).type_as(e) for x in last))
        return self.query(h, e), suggested, state

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        """For the marginal: with g and u as distributions, ``p(word | i) = g u_i / (g . u_i)``."""
        if not readout.mixes_words:
            return super().step(memory, state, word, position, readout)
        query, suggested, state = self.read_words(word[..., None], state)
        attention = self.attend(memory, query[:, :, 0], position, readout)
        g, u = self.output(suggested[:, :, 0]).softmax(-1), memory.votes  # (B, N, V), (B, L, V)
        marginal = g * ((attention.weights / (g @ u.mT).clamp(min=TINY)) @ u)
        return state, marginal.type_as(memory.mean).clamp(min=TINY).log(), attention

    @classmethod
    def has_own_step(cls) -> bool:
        return cls.step is not Votes.step

    def advance(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        query, suggested, state = self.read_words(word[..., None], state)
        attention = self.attend(memory, query[:, :, 0], position, readout)
        return state, suggested[:, :, 0] + attention.context, attention

    def forward(
        self,
        features: Tensor,
        tokens: Tensor,
        readout: Readout | None = None,
        copies: int = 1,
        visible: Tensor | None = None,
    ) -> Trace:
        """Equals the loop over `step`, with all words at once."""
        readout = readout or Expected()
        if self.has_own_step() or readout.mixes_words or copies > 1:
            return super().forward(features, tokens, readout, copies, visible)
        memory, words = self.prepare(features, visible), Words(tokens, features.device)
        query, suggested, _ = self.read_words(words.previous, self.start(memory, tokens.shape[1]))
        attention = self.attend(memory, words.take(query), words.position, readout)
        deep = words.take(suggested) + attention.context  # (B, M, E)
        log_probs = word_log_probs(self.output, deep, words.targets, words.mask)
        columns = (*log_probs, *attention[1:])
        return Trace(words.tokens, words.tokens != PAD, *map(words.put, columns))

    def cell_log_probs(
        self,
        features: Tensor,
        tokens: Tensor,
        draws: int = 0,
        visible: Tensor | None = None,
        shared_draws: bool = False,
    ) -> CellLogProbs:
        """p(word | cell) for every word and cell, and `draws` cells drawn for each word."""
        memory, words = self.prepare(features, visible), Words(tokens, features.device)
        query, suggested, _ = self.read_words(words.previous, self.start(memory, tokens.shape[1]))
        log_alpha = self.distribution(memory, words.take(query), words.position)  # (B, M, L)
        drawn = (draw_shared if shared_draws else draw)(log_alpha, draws)
        g, u = self.output(words.take(suggested)), F.linear(memory.values, self.output.weight)
        columns = (*pair_log_probs(g, u, words.targets), log_alpha, drawn)
        return CellLogProbs(words.tokens, words.tokens != PAD, *map(words.put, columns))


class Words:
    """The words of `tokens` (B, N, T), with each image's in one row (B, M) and the padding last."""

    def __init__(self, tokens: Tensor, device: torch.device) -> None:
        real, order = (tokens != PAD).cpu().flatten(1).sort(dim=1, descending=True, stable=True)
        most = int(real.sum(1).max())
        self.mask, self.order = real[:, :most], order[:, :most].to(device)
        self.tokens = tokens.to(device)
        self.images = torch.arange(len(tokens), device=device)[:, None]
        self.previous = F.pad(self.tokens, (1, -1), value=START)
        self.targets, self.position = self.take(self.tokens), self.order % tokens.shape[2]

    def take(self, x: Tensor) -> Tensor:
        """(B, N, T, ...) -> (B, M, ...)."""
        return x.flatten(1, 2)[self.images, self.order]

    def put(self, x: Tensor) -> Tensor:
        """(B, M, ...) -> (B, N, T, ...), with zeros for the padding."""
        real = (self.targets != PAD).view(*x.shape[:2], *[1] * (x.ndim - 2))
        whole = x.new_zeros(len(x), self.tokens[0].numel(), *x.shape[2:])
        whole[self.images, self.order] = x * real
        return whole.unflatten(1, self.tokens.shape[1:])


def tries_every_cell(decoder: type[Decoder]) -> bool:
    """Whether `cell_log_probs` describes that decoder."""
    return issubclass(decoder, Votes) and not decoder.has_own_step()


def pair_log_probs(g: Tensor, u: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`word_log_probs` of the logits ``g_m + u_l``, for every m and l, without forming them.

    (..., M, V), (..., L, V), (..., M) -> (..., M, L). The normalisers are ``exp(g) @ exp(u).T``.
    """
    dtype = torch.promote_types(g.dtype, torch.float32)
    g, u = (x - x.detach().amax(-1, keepdim=True) for x in (g, u))
    log_z = (g.exp() @ u.exp().mT).to(dtype).clamp(min=TINY).log()
    of_cells = u.take_along_dim(targets[..., None, :], dim=-1).mT
    target = g.gather(-1, targets[..., None]).to(dtype) + of_cells
    mean = (g.sum(-1)[..., None].to(dtype) + u.sum(-1)[..., None, :]) / g.shape[-1]
    return target - log_z, mean - log_z

"""The default decoder: step first and then attend (Luong et al. 2015), and let each cell vote.

    h, c        = LSTM(e, h, c)
    alpha       = softmax_i score(h + W e, a_i)
    g           = L_o tanh(L_e e + L_h h)           what the sentence so far suggests
    u_i         = L_o tanh(L_a a_i)                 what cell i suggests
    p(word)     = softmax(g + read(alpha, u))

Unlike in Xu et al., what was read is not fed back into the LSTM. So a choice of cell affects only
one word, and under teacher forcing all words can attend at once. Since L_o is linear, the code
reads the cells before that layer, and applies it once to the sum.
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
from captioning.model.decoder import (
    AttentionOutput,
    CellLogProbs,
    Decoder,
    LstmState,
    Memory,
    initialise,
)
from captioning.model.teacher_forcing import Trace, word_log_probs
from captioning.system.devices import full_precision, has_bf16
from captioning.system.transfers import to_device

TINY = 1e-30  # the least probability, so that its log is finite


class Sentence(NamedTuple):
    """What the LSTM makes of the words so far, at each position."""

    hidden: Tensor  # (B, N, T, H)
    query: Tensor  # (B, N, T, H), h + W e
    suggested: Tensor  # (B, N, T, E), g before L_o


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
        memory = super().prepare_for(readout, features, visible)
        if not readout.mixes_words:
            return memory
        return memory._replace(votes=F.linear(memory.values, self.output.weight).softmax(-1))

    def read_words(self, words: Tensor, state: LstmState) -> tuple[Sentence, LstmState]:
        """Runs the LSTM over `words` (B, N, T). Returns its results, and its last state."""
        e = self.embed(words)
        first = tuple(x.flatten(0, 1)[None].contiguous() for x in state)
        self.lstm.train(self.training or torch.is_grad_enabled())  # cuDNN's backward needs it
        # Under autocast, cuDNN would take fp16, and oneDNN fails unless the processor has bf16.
        with nullcontext() if e.is_cpu and has_bf16(e.device) else full_precision(e):
            h, last = self.lstm(e.flatten(0, 1), first)
        h = h.unflatten(0, words.shape[:2])
        suggested = self.dropout((self.deep_word(e) + self.deep_state(h)).tanh())
        state = LstmState(*(x.view(state.hidden.shape).type_as(e) for x in last))
        return Sentence(h.type_as(e), self.query(h, e), suggested), state

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        """Under the marginal read-out, the logits are ``log sum_i alpha_i p(word | i)``.

        With g and u_i as distributions over the words, ``p(word | i) = g u_i / (g . u_i)``.
        """
        if not readout.mixes_words:
            return super().step(memory, state, word, position, readout)
        state, suggested, attention = self._read_and_attend(memory, state, word, position, readout)
        g, u = self.output(suggested).softmax(-1), memory.votes  # (B, N, V), (B, L, V)
        marginal = g * ((attention.weights / (g @ u.mT).clamp(min=TINY)) @ u)
        return state, marginal.type_as(memory.mean).clamp(min=TINY).log(), attention

    def advance(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        state, suggested, attention = self._read_and_attend(memory, state, word, position, readout)
        return state, suggested + attention.context, attention

    def _read_and_attend(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[LstmState, Tensor, AttentionOutput]:
        """Returns the new state, g before L_o, and the attention, for one word."""
        sentence, state = self.read_words(word[..., None], state)
        attention = self.attend(memory, sentence.query[:, :, 0], position, readout)
        return state, sentence.suggested[:, :, 0], attention._replace(hidden=state.hidden)

    @classmethod
    def gives_cell_log_probs(cls) -> bool:
        """False for a subclass that changes the step, as the equations above then do not hold."""
        return cls.step is Votes.step and cls.advance is Votes.advance

    def forward(
        self,
        features: Tensor,
        tokens: Tensor,
        readout: Readout | None = None,
        samples: int = 1,
        visible: Tensor | None = None,
    ) -> Trace:
        """Gives the same result as the loop over `step`, but computes all words at once."""
        readout = readout or Expected()
        if not self.gives_cell_log_probs() or readout.mixes_words or samples > 1:
            return super().forward(features, tokens, readout, samples, visible)
        memory, words = self.prepare(features, visible), Words(tokens, features.device)
        sentence, _ = self.read_words(words.previous, self.start(memory, tokens.shape[1]))
        attention = self.attend(memory, words.take(sentence.query), words.position, readout)
        deep = words.take(sentence.suggested) + attention.context  # (B, M, E)
        log_probs = word_log_probs(self.output, deep, words.targets, words.mask)
        columns = (
            *log_probs,
            attention.log_alpha,
            attention.weights,
            attention.log_pick,
            attention.gate,
        )
        return Trace._make([*words.spread(*columns), words.masked(sentence.hidden)])

    def cell_log_probs(
        self,
        features: Tensor,
        tokens: Tensor,
        draws: int = 0,
        visible: Tensor | None = None,
        shared_draws: bool = False,
    ) -> CellLogProbs:
        memory, words = self.prepare(features, visible), Words(tokens, features.device)
        sentence, _ = self.read_words(words.previous, self.start(memory, tokens.shape[1]))
        query = words.take(sentence.query)
        log_alpha = self.distribution(memory, query, words.position)  # (B, M, L)
        drawn = (draw_shared if shared_draws else draw)(log_alpha, draws)
        g = self.output(words.take(sentence.suggested))  # (B, M, V)
        u = F.linear(memory.values, self.output.weight)  # (B, L, V)
        columns = *pair_log_probs(g, u, words.targets), log_alpha, drawn
        return CellLogProbs._make([*words.spread(*columns), words.masked(sentence.hidden)])


class Words:
    """Packs the words of all of an image's captions into one row, so that less is padding.

    `tokens` is (B, N, T), and a packed tensor is (B, M, ...), for at most M words an image.
    """

    def __init__(self, tokens: Tensor, device: torch.device) -> None:
        real, order = (tokens != PAD).cpu().flatten(1).sort(dim=1, descending=True, stable=True)
        most = int(real.sum(1).max())
        self.mask, self.order = real[:, :most], to_device(order[:, :most], device)
        self.tokens = to_device(tokens, device)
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

    def spread(self, *columns: Tensor) -> tuple[Any, ...]:
        """Returns the tokens, their mask, and each packed column as (B, N, T, ...)."""
        return self.tokens, self.tokens != PAD, *map(self.put, columns)

    def masked(self, x: Tensor) -> Tensor:
        """Sets the padding of (B, N, T, H) to zero."""
        return x * (self.tokens != PAD)[..., None]


def pair_log_probs(g: Tensor, u: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what `word_log_probs` would for the logits ``g_m + u_l``, for every word and cell.

    (..., M, V), (..., L, V), (..., M) -> (..., M, L). The (M, L, V) logits are never formed, as
    their softmaxes' normalisers are the matrix product ``exp(g) @ exp(u).T``.
    """
    dtype = torch.promote_types(g.dtype, torch.float32)
    g, u = (x - x.detach().amax(-1, keepdim=True) for x in (g, u))
    log_z = (g.exp() @ u.exp().mT).to(dtype).clamp(min=TINY).log()
    of_cells = u.take_along_dim(targets[..., None, :], dim=-1).mT
    target = g.gather(-1, targets[..., None]).to(dtype) + of_cells
    mean = (g.sum(-1)[..., None].to(dtype) + u.sum(-1)[..., None, :]) / g.shape[-1]
    return target - log_z, mean - log_z

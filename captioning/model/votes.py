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
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import DecoderSettings
from captioning.data.vocabulary import PAD
from captioning.encoders.encoder import Grid
from captioning.model.attention.readouts import Readout, draw, draw_shared
from captioning.model.decoder import (
    AttentionOutput,
    CellLogProbs,
    Decoder,
    LstmState,
    Memory,
    initialise,
)
from captioning.model.softmax import TINY, pair_log_probs
from captioning.model.teacher_forcing import Trace, previous_words, score_words
from captioning.system.devices import full_precision, has_bf16
from captioning.system.transfers import to_device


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

    def read_words(self, words: Tensor, state: LstmState) -> tuple[Tensor, Tensor, LstmState]:
        """Runs the LSTM over `words` (B, N, T). Returns e and h for each, and the last state."""
        e = self.embed(words)
        first = tuple(x.flatten(0, 1)[None].contiguous() for x in state)
        self.lstm.train(self.training or torch.is_grad_enabled())  # cuDNN's backward needs it
        # Under autocast, cuDNN would take fp16, and oneDNN fails unless the processor has bf16.
        with nullcontext() if e.is_cpu and has_bf16(e.device) else full_precision(e):
            h, last = self.lstm(e.flatten(0, 1), first)
        state = LstmState(*(x.view(state.hidden.shape).type_as(e) for x in last))
        return e, h.unflatten(0, words.shape[:2]), state

    def suggest(self, e: Tensor, h: Tensor) -> Tensor:
        """What the sentence so far suggests: g before L_o."""
        return self.dropout((self.deep_word(e) + self.deep_state(h)).tanh())

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        """Under the marginal read-out, the logits are ``log sum_i alpha_i p(word | i)``.

        With g and u_i as distributions over the words, ``p(word | i) = g u_i / (g . u_i)``.
        """
        e, h, state = self.read_words(word[..., None], state)
        e, h = e[:, :, 0], h[:, :, 0]
        attention = self.attend(memory, self.query(h, e), position, readout)
        attention = attention._replace(hidden=state.hidden)
        if not readout.mixes_words:
            return state, self.output(self.suggest(e, h) + attention.context), attention
        g, u = self.output(self.suggest(e, h)).softmax(-1), memory.votes  # (B, N, V), (B, L, V)
        marginal = g * ((attention.weights / (g @ u.mT).clamp(min=TINY)) @ u)
        return state, marginal.type_as(memory.mean).clamp(min=TINY).log(), attention

    @classmethod
    def gives_cell_log_probs(cls) -> bool:
        """False for a subclass that changes the step, as the equations above then do not hold."""
        return cls.step is Votes.step

    def teacher_force(self, memory: Memory, state: Any, tokens: Tensor, readout: Readout) -> Trace:
        """Gives the same result as the loop over `step`, but computes all words at once."""
        # Packing the words would hide which of them are runs of one caption, from dropout and from
        # the read-out.
        if not self.gives_cell_log_probs() or readout.mixes_words or self.dropout.samples > 1:
            return super().teacher_force(memory, state, tokens, readout)
        words, e, h, suggested = self._read_captions(state, tokens)
        attention = self.attend(memory, self.query(h, e), words.position, readout)
        deep = suggested + attention.context  # (B, M, E)
        log_probs = score_words(self.output, deep, words.targets, words.mask)
        looks = attention.log_alpha, attention.weights, attention.log_pick, attention.gate
        return Trace(*words.spread(*log_probs, *looks, h.type_as(e)))

    def cell_log_probs(
        self,
        features: Tensor,
        tokens: Tensor,
        draws: int = 0,
        visible: Tensor | None = None,
        shared_draws: bool = False,
    ) -> CellLogProbs:
        memory = self.prepare(features, visible)
        words, e, h, suggested = self._read_captions(self.start(memory, tokens.shape[1]), tokens)
        log_alpha = self.distribution(memory, self.query(h, e), words.position)  # (B, M, L)
        drawn = (draw_shared if shared_draws else draw)(log_alpha, draws)
        g = self.output(suggested)  # (B, M, V)
        u = F.linear(memory.values, self.output.weight)  # (B, L, V)
        log_probs = pair_log_probs(g, u, words.targets)
        return CellLogProbs(*words.spread(*log_probs, log_alpha, drawn, h.type_as(e)))

    def _read_captions(
        self, state: LstmState, tokens: Tensor
    ) -> tuple["Words", Tensor, Tensor, Tensor]:
        """Runs the LSTM over whole captions. Returns e, h and `suggest`, packed as (B, M, ...)."""
        words = Words(tokens, state.hidden.device)
        e, h, _ = self.read_words(words.previous, state)
        packed = words.take(e), words.take(h)
        return words, *packed, self.suggest(*packed)


class Words:
    """Packs the words of all of an image's captions into one row, so that less is padding.

    `tokens` is (B, N, T), and a packed tensor is (B, M, ...), for at most M words an image.
    """

    def __init__(self, tokens: Tensor, device: torch.device) -> None:
        real, order = (tokens != PAD).cpu().flatten(1).sort(dim=1, descending=True, stable=True)
        most = int(real.sum(1).max())
        starts = order.shape[1] * torch.arange(len(order))[:, None]
        self.mask = real[:, :most]  # on the CPU
        self.places = to_device(starts + order[:, :most], device)  # (B, M), among all B N T tokens
        self.tokens = to_device(tokens, device)
        self.previous = previous_words(tokens, device)
        self.targets, self.position = self.take(self.tokens), self.places % tokens.shape[2]

    def take(self, x: Tensor) -> Tensor:
        """(B, N, T, ...) -> (B, M, ...)."""
        rows = x.flatten(0, 2).index_select(0, self.places.flatten())
        return rows.unflatten(0, self.places.shape)

    def spread(self, *columns: Tensor) -> tuple[Any, ...]:
        """Returns the tokens, their mask, and each packed column as (B, N, T, ...).

        The padding is zero.
        """
        real, places = self.targets != PAD, self.places.flatten()

        def unpacked(x: Tensor) -> Tensor:
            rows = (x * real.view(*real.shape, *[1] * (x.ndim - 2))).flatten(0, 1)
            whole = x.new_zeros(self.tokens.numel(), *x.shape[2:]).index_copy_(0, places, rows)
            return whole.unflatten(0, self.tokens.shape)

        return self.tokens, self.tokens != PAD, *map(unpacked, columns)

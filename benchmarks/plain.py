"""The benchmark's baseline and the tests' oracle: both decoders, written with no care for speed.

One caption per row with its own copy of the features, stock layers, the output layer inside the
loop, and beam search one image at a time. The tests hold the package to its losses,
gradients and captions.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import Settings
from captioning.data.vocabulary import END, PAD, START, UNKNOWN

State = tuple[Tensor, Tensor]
Read = Callable[[Tensor], Tensor]  # from the attention alpha (rows, L) to the weights that are read


def expected(alpha: Tensor) -> Tensor:
    """Soft attention."""
    return alpha


def sample(alpha: Tensor) -> Tensor:
    """Hard attention in training: one cell, drawn from alpha. No gradient passes through it."""
    return F.one_hot(draw(alpha, 1)[:, 0], alpha.shape[1]).to(alpha.dtype)


def argmax(alpha: Tensor) -> Tensor:
    """Hard attention in decoding: the likeliest cell."""
    return F.one_hot(alpha.argmax(1), alpha.shape[1]).to(alpha.dtype)


def draw(alpha: Tensor, count: int) -> Tensor:
    return torch.multinomial(alpha, count, replacement=True)


class PlainXu(nn.Module):
    """The decoder of Xu et al.: attend, then feed what was read to the LSTM."""

    def __init__(self, settings: Settings, words: int, features: int, places: Tensor) -> None:
        super().__init__()
        self.settings = settings
        hidden, embedding = settings.hidden_size, settings.embedding_size
        inner = settings.attention_size
        self.project, self.norm = nn.Linear(features, hidden), nn.LayerNorm(hidden)
        self.place, self.places = nn.Linear(2, hidden, bias=False), places
        self.initial = nn.Linear(hidden, 2 * hidden)
        self.embedding = nn.Embedding(words, embedding)
        self.word_query = nn.Linear(embedding, hidden, bias=False)
        self.w, self.u = nn.Linear(hidden, inner, bias=False), nn.Linear(hidden, inner)
        self.v = nn.Parameter(torch.empty(inner))
        self.gate = nn.Linear(hidden, 1)
        self.lstm = nn.LSTMCell(embedding + hidden, hidden)
        self.lstm.bias_hh.requires_grad_(False).zero_()  # one bias is enough
        self.deep_word = nn.Linear(embedding, embedding)
        self.deep_state = nn.Linear(2 * hidden, embedding)
        self.output = nn.Linear(embedding, words)
        self.cell_dropout = nn.Dropout(settings.cell_dropout)
        self.dropout = nn.Dropout(settings.dropout)
        self.baseline = 0.0  # REINFORCE's b: a moving average of a word's log-likelihood

    def begin(self, features: Tensor) -> tuple[Tensor, Tensor, State]:
        """(rows, L, D) -> the annotations, their keys, and the first state."""
        even = (
            features / (features.mean(-1, keepdim=True) + 1e-6)
        ).sqrt()  # for features after a ReLU
        even = self.cell_dropout(even)
        a = self.norm(self.project(even - even.mean(-1, keepdim=True)))
        a = a + self.place(self.places)
        h, c = self.initial(F.layer_norm(a.mean(1), a.shape[-1:])).tanh().chunk(2, dim=-1)
        return a, self.u(a), (h, c)

    def attend(self, keys: Tensor, h: Tensor, e: Tensor) -> Tensor:
        """alpha (rows, L), by the additive score."""
        query = self.w(h + self.word_query(e))
        return (torch.tanh(keys + query[:, None]) @ self.v).softmax(-1)

    def step(
        self, a: Tensor, keys: Tensor, state: State, token: Tensor, read: Read
    ) -> tuple[Tensor, State, Tensor]:
        """The next word's logits, the new state, and the probability of the cell that was read."""
        h, e = state[0], self.dropout(self.embedding(token))
        alpha = self.attend(keys, h, e)
        weights = read(alpha)
        z = self.gate(h).sigmoid() * (weights[:, None] @ a)[:, 0]
        h, c = self.lstm(torch.cat([e, z], dim=-1), state)
        deep = torch.tanh(self.deep_word(e) + self.deep_state(torch.cat([h, z], dim=-1)))
        return self.output(self.dropout(deep)), (h, c), (weights * alpha).sum(-1)

    def loss(self, features: Tensor, tokens: Tensor) -> Tensor:
        """Soft attention's loss per token, of `tokens` (rows, T)."""
        a, keys, state = self.begin(features)
        total, smoothing = features.new_zeros(()), self.settings.label_smoothing
        for previous, target in zip(F.pad(tokens, (1, -1), value=START).T, tokens.T, strict=True):
            logits, state, _ = self.step(a, keys, state, previous, expected)
            total = total + F.cross_entropy(
                logits, target, ignore_index=PAD, reduction="sum", label_smoothing=smoothing
            )
        return total / (tokens != PAD).sum()

    def reinforce_loss(self, features: Tensor, tokens: Tensor) -> Tensor:
        """Hard attention as in the paper, for words y and sampled cells s. Its gradient estimates

        -grad E_s[log p(y | s)] = -E_s[grad log p(y | s) + (log p(y | s) - T b) grad log p(s)]
        """
        a, keys, state = self.begin(features)
        log_p_words = log_p_cells = features.new_zeros(len(tokens))
        for previous, target in zip(F.pad(tokens, (1, -1), value=START).T, tokens.T, strict=True):
            logits, state, p_cell = self.step(a, keys, state, previous, sample)
            cost = F.cross_entropy(logits, target, ignore_index=PAD, reduction="none")
            log_p_words = log_p_words - cost
            log_p_cells = log_p_cells + p_cell.log() * (target != PAD)
        words = (tokens != PAD).sum(1).to(log_p_words)
        advantage = log_p_words.detach() - words * self.baseline
        self.baseline = 0.9 * self.baseline + 0.1 * (log_p_words.sum() / words.sum()).item()
        return -(log_p_words + advantage * log_p_cells).sum() / (tokens != PAD).sum()

    @torch.no_grad()
    def beam_search(self, features: Tensor, beam: int, read: Read = expected) -> list[int]:
        """The best caption of one image, (L, D)."""
        a, keys, state = self.begin(features[None])
        captions = torch.full((1, 1), START, device=features.device)
        totals = features.new_zeros(1)
        finished: list[tuple[float, list[int]]] = []
        for t in range(self.settings.max_words + 1):
            logits, state, _ = self.step(a, keys, state, captions[:, -1], read)
            log_probs = logits.log_softmax(-1)
            log_probs[:, [PAD, START, UNKNOWN]] = -math.inf
            if t == 0:
                log_probs[:, END] = -math.inf
            if t == self.settings.max_words:  # each ends if that is likeliest, and else is cut off
                ends = (log_probs.argmax(1) == END).tolist()
                rows = zip(
                    ends, (totals + log_probs[:, END]).tolist(), captions.tolist(), strict=True
                )
                length = (t + 1) ** self.settings.length_penalty
                finished += [(total / length, [*row[1:], END]) for end, total, row in rows if end]
                break
            totals, chosen = (totals[:, None] + log_probs).flatten().topk(beam - len(finished))
            parent, token = chosen // logits.shape[1], chosen % logits.shape[1]
            captions = torch.cat([captions[parent], token[:, None]], dim=1)
            ended = token == END
            for total, caption in zip(
                totals[ended].tolist(), captions[ended].tolist(), strict=True
            ):
                finished.append((total / (t + 1) ** self.settings.length_penalty, caption[1:]))
            captions, totals, parent = captions[~ended], totals[~ended], parent[~ended]
            if len(captions) == 0:
                break
            state = state[0][parent], state[1][parent]
        return max(finished)[1] if finished else captions[0, 1:].tolist()


class PlainVotes(PlainXu):
    """The default decoder: the LSTM steps first, and each cell votes on the next word."""

    def __init__(self, settings: Settings, words: int, features: int, places: Tensor) -> None:
        super().__init__(settings, words, features, places)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        del self.gate
        self.lstm = nn.LSTMCell(embedding, hidden)
        self.lstm.bias_hh.requires_grad_(False).zero_()
        self.deep_state, self.deep_cell = nn.Linear(hidden, embedding), nn.Linear(hidden, embedding)

    def votes(
        self, a: Tensor, keys: Tensor, state: State, token: Tensor
    ) -> tuple[Tensor, Tensor, State]:
        """Where to look (rows, L), and the next word's logits if each cell is read (rows, L, V)."""
        e = self.dropout(self.embedding(token))
        h, c = self.lstm(e, state)
        g = self.output(self.dropout(torch.tanh(self.deep_word(e) + self.deep_state(h))))
        u = self.dropout(torch.tanh(self.deep_cell(a))) @ self.output.weight.T
        return self.attend(keys, h, e), g[:, None] + u, (h, c)

    def step(
        self, a: Tensor, keys: Tensor, state: State, token: Tensor, read: Read
    ) -> tuple[Tensor, State, Tensor]:
        alpha, logits, state = self.votes(a, keys, state, token)
        weights = read(alpha)
        return (weights[:, None] @ logits)[:, 0], state, (weights * alpha).sum(-1)

    def vimco_loss(self, features: Tensor, tokens: Tensor, samples: int) -> Tensor:
        """The default for hard attention (Mnih and Rezende 2016). For each word, it raises

        F = log mean_k p(word | s_k), over K cells drawn from alpha.

        Cell k's baseline is F with its log-probability replaced by the mean of the others'.
        """
        a, keys, state = self.begin(features)
        total, own = features.new_zeros(()), torch.eye(samples, device=features.device).bool()
        for previous, target in zip(F.pad(tokens, (1, -1), value=START).T, tokens.T, strict=True):
            alpha, logits, state = self.votes(a, keys, state, previous)
            cells = draw(alpha, samples)  # (rows, K)
            f = logits.log_softmax(-1)[range(len(target)), :, target].gather(1, cells)
            bound = f.logsumexp(1) - math.log(samples)
            others = (f.sum(1, keepdim=True) - f) / (samples - 1)
            replaced = torch.where(own, others[:, :, None], f[:, None])  # (rows, K, K)
            baseline = replaced.logsumexp(2) - math.log(samples)
            advantage = (bound[:, None] - baseline).detach()
            choice = (advantage * alpha.gather(1, cells).log()).sum(1)
            total = total - ((bound + choice) * (target != PAD)).sum()
        return total / (tokens != PAD).sum()

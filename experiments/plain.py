"""The default model written the plain way, as the paper's equations read.

One caption per row with its own copy of the features, keys projected once, stock layers, the
output layer inside the loop, and beam search one image at a time. The paper's decoder is the
benchmark's baseline, and the tests hold the package to the loss, gradients and captions of both.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config.settings import Settings
from captioning.data.vocabulary import END, PAD, START, UNKNOWN

State = tuple[Tensor, Tensor]


class PlainCaptioner(nn.Module):
    """The decoder of Xu et al., with soft attention."""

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

    def begin(self, features: Tensor) -> tuple[Tensor, Tensor, State]:
        """(rows, L, D) -> the annotations, their keys, and the first state."""
        even = (features / (features.mean(-1, keepdim=True) + 1e-6)).sqrt()
        even = self.cell_dropout(even)
        a = self.norm(self.project(even - even.mean(-1, keepdim=True)))
        a = a + self.place(self.places)
        h, c = self.initial(F.layer_norm(a.mean(1), a.shape[-1:])).tanh().chunk(2, dim=-1)
        return a, self.u(a), (h, c)

    def step(self, a: Tensor, keys: Tensor, state: State, token: Tensor) -> tuple[Tensor, State]:
        h, e = state[0], self.dropout(self.embedding(token))
        query = self.w(h + self.word_query(e))
        alpha = (torch.tanh(keys + query[:, None]) @ self.v).softmax(-1)
        z = self.gate(h).sigmoid() * (alpha[:, None] @ a)[:, 0]
        h, c = self.lstm(torch.cat([e, z], dim=-1), state)
        deep = torch.tanh(self.deep_word(e) + self.deep_state(torch.cat([h, z], dim=-1)))
        return self.output(self.dropout(deep)), (h, c)

    def loss(self, features: Tensor, tokens: Tensor) -> Tensor:
        """The loss per token, of `tokens` (rows, T)."""
        a, keys, state = self.begin(features)
        previous, total = torch.full_like(tokens[:, 0], START), features.new_zeros(())
        for target in tokens.T:
            logits, state = self.step(a, keys, state, previous)
            total = total + F.cross_entropy(
                logits,
                target,
                ignore_index=PAD,
                reduction="sum",
                label_smoothing=self.settings.label_smoothing,
            )
            previous = target
        return total / (tokens != PAD).sum()

    @torch.no_grad()
    def beam_search(self, features: Tensor, beam: int) -> list[int]:
        """The best caption of one image, (L, D)."""
        a, keys, state = self.begin(features[None])
        captions = torch.full((1, 1), START, device=features.device)
        totals = features.new_zeros(1)
        finished: list[tuple[float, list[int]]] = []
        for t in range(self.settings.max_words):
            logits, state = self.step(a, keys, state, captions[:, -1])
            log_probs = logits.log_softmax(-1)
            log_probs[:, [PAD, START, UNKNOWN]] = -math.inf
            if t == 0:
                log_probs[:, END] = -math.inf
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


class PlainVotes(PlainCaptioner):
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
        e = self.embedding(token)
        h, c = self.lstm(e, state)
        query = self.w(h + self.word_query(e))
        alpha = (torch.tanh(keys + query[:, None]) @ self.v).softmax(-1)
        g = self.output(torch.tanh(self.deep_word(e) + self.deep_state(h)))
        u = torch.tanh(self.deep_cell(a)) @ self.output.weight.T
        return alpha, g[:, None] + u, (h, c)

    def step(self, a: Tensor, keys: Tensor, state: State, token: Tensor) -> tuple[Tensor, State]:
        alpha, logits, state = self.votes(a, keys, state, token)
        return (alpha[:, None] @ logits)[:, 0], state  # hard attention takes one row of `logits`

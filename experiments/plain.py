"""The default model written the plain way, as the paper's equations read.

One caption per row with its own copy of the features, keys projected once, stock layers, the
output layer inside the loop, and beam search one image at a time. It is the benchmark's baseline,
and the tests hold the package to its loss, gradients and captions.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.config import Config, known
from captioning.model.decoder import Decoder
from captioning.tokens import END, PAD, START, UNKNOWN

State = tuple[Tensor, Tensor]


class PlainCaptioner(nn.Module):
    def __init__(self, config: Config, words: int, features: int, places: Tensor) -> None:
        super().__init__()
        self.config = config
        hidden, embedding = known(config.hidden_size), known(config.embedding_size)
        inner = known(config.attention_size)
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
        self.cell_dropout = nn.Dropout(known(config.cell_dropout))
        self.dropout = nn.Dropout(known(config.dropout))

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
                label_smoothing=self.config.label_smoothing,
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
        for t in range(self.config.max_words):
            logits, state = self.step(a, keys, state, captions[:, -1])
            log_probs = logits.log_softmax(-1)
            log_probs[:, [PAD, START, UNKNOWN] + [END] * (t == 0)] = -math.inf
            totals, chosen = (totals[:, None] + log_probs).flatten().topk(beam - len(finished))
            parent, token = chosen // logits.shape[1], chosen % logits.shape[1]
            captions = torch.cat([captions[parent], token[:, None]], dim=1)
            ended = token == END
            for total, caption in zip(
                totals[ended].tolist(), captions[ended].tolist(), strict=True
            ):
                finished.append((total / (t + 1) ** self.config.length_penalty, caption[1:]))
            captions, totals, parent = captions[~ended], totals[~ended], parent[~ended]
            if len(captions) == 0:
                break
            state = state[0][parent], state[1][parent]
        return max(finished)[1] if finished else captions[0, 1:].tolist()


def in_plain_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The package's weights, or their gradients, under this model's names."""
    plain = {name.removeprefix("cells.").removeprefix("score."): x for name, x in tensors.items()}
    halves = plain.pop("lstm_word.weight"), plain.pop("lstm_context.weight")
    plain["lstm.weight_ih"] = torch.cat(halves, dim=1)
    plain["lstm.bias_ih"] = plain.pop("lstm_word.bias")
    plain["lstm.weight_hh"] = plain.pop("lstm_hidden.weight")
    return plain


def twin_of(decoder: Decoder, config: Config) -> PlainCaptioner:
    """The plain model with `decoder`'s weights."""
    weights = in_plain_names(decoder.state_dict())
    words, features = len(weights["output.bias"]), weights["project.weight"].shape[1]
    twin = PlainCaptioner(config, words, features, weights.pop("places")).to(decoder.output.weight)
    twin.load_state_dict(twin.state_dict() | weights)
    return twin

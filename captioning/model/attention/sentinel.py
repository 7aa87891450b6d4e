"""The sentinel, which lets a model write a word without looking at any cell (Lu et al. 2017)."""

import torch
from torch import Tensor, nn


class Sentinel(nn.Module):
    """Adds one attention logit to those of the cells, and a learnt vector to read instead."""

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


class Recall(nn.Module):
    """What `xu` reads where it looks nowhere: ``W_s (sigmoid(W [e, h]) * tanh(c))``."""

    def __init__(self, embedding: int, hidden: int, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(embedding + hidden, hidden)
        self.value = nn.Linear(hidden, width, bias=False)

    def forward(self, e: Tensor, h: Tensor, c: Tensor, weights: Tensor) -> Tensor:
        """The last of `weights` (B, N, L + 1) is the sentinel's."""
        recalled = self.value(self.gate(torch.cat([e, h], dim=-1)).sigmoid() * c.tanh())
        return weights[..., -1:] * recalled

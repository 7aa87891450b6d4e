"""How well each cell answers a query, and attention among the cells themselves."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.system import plugins

MASKED = -1e7  # the logit of a masked cell: far below even those outside a window
CPU_BLOCK = 2**19  # elements that fit a cache


@dataclass(frozen=True)
class Sizes:
    query: int  # H
    value: int  # D, which equals H once the cells are projected
    inner: int  # of a score with a hidden layer: --attention-size
    cells: int  # L


class Score(nn.Module):
    """Maps a query (B, N, H) and the keys of its image to logits (B, N, L)."""

    uses: tuple[str, ...] = ("attention_size",)  # the settings that make a difference to it
    same_width = False  # whether it needs cells as wide as the query
    cell_gain = 1.0  # the initial scale of the projected cells' features

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()

    def keys(self, values: Tensor) -> Tensor:
        """Whatever depends on the cells (B, L, D) alone. It is computed once per image."""
        return values


class Additive(Score):
    """``v . tanh(W h + U a)`` (Bahdanau et al. 2015), the score of Xu et al."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.w = nn.Linear(sizes.query, sizes.inner, bias=False)
        self.u = nn.Linear(sizes.value, sizes.inner)
        self.v = nn.Parameter(torch.randn(sizes.inner) / math.sqrt(sizes.inner))

    def keys(self, values: Tensor) -> Tensor:
        return self.u(values)

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        # On a CPU, a few images at a time, and tanh(x) as 2 sigmoid(2 x) - 1, are thrice as fast.
        query, keys = 2 * self.w(query), 2 * keys  # (B, N, A), (B, L, A)
        images = 1 + CPU_BLOCK // (query.shape[1] * keys[0].numel()) if keys.is_cpu else len(keys)
        blocks = zip(query.split(images), keys.split(images), strict=True)
        sums = [F.linear((q[:, :, None] + k[:, None]).sigmoid_(), self.v[None]) for q, k in blocks]
        return 2 * torch.cat(sums)[..., 0].type_as(self.v) - self.v.sum()


class Dot(Score):
    """``h . a`` (Luong et al. 2015)."""

    uses, same_width = (), True
    cell_gain = 0.1  # nothing else scales the logits, and a saturated softmax stops learning

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        return query @ keys.mT


class ScaledDot(Score):
    """``h . a / sqrt(H)`` (Vaswani et al. 2017)."""

    uses, same_width = (), True

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        return query @ keys.mT / math.sqrt(query.shape[-1])


class General(Score):
    """``h . W a`` (Luong et al. 2015): the dot score, on projected keys.

    The parameter is ``H W``. Adam moves every entry by about the learning rate, and on ``W``
    itself a few such steps saturate the softmax.
    """

    uses = ()

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.w = nn.Linear(sizes.value, sizes.query, bias=False)
        nn.init.normal_(self.w.weight, std=math.sqrt(sizes.query / sizes.value))  # logits near 1

    def keys(self, values: Tensor) -> Tensor:
        return self.w(values) / self.w.out_features

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        return query @ keys.mT


class Cosine(Score):
    """``k cos(h, a)`` (Graves et al. 2014). With k fixed at 1 the map would be nearly flat."""

    uses, same_width = (), True

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.log_k = nn.Parameter(torch.tensor(math.log(10.0)))

    def keys(self, values: Tensor) -> Tensor:
        return F.normalize(values, dim=-1)

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        return self.log_k.exp() * (F.normalize(query, dim=-1) @ keys.mT)


class Location(Score):
    """``W h`` (Luong et al. 2015): blind to what the cells hold, and tied to one grid."""

    uses = ()

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.w = nn.Linear(sizes.query, sizes.cells, bias=False)

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        return self.w(query)


class Uniform(Score):
    """Equal attention to all cells. The control `none` reads its mean, and `random` a sample."""

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        return query.new_zeros(*query.shape[:2], keys.shape[1])


SCORES: dict[str, type[Score]] = {
    "additive": Additive,
    "dot": Dot,
    "scaled-dot": ScaledDot,
    "general": General,
    "cosine": Cosine,
    "location": Location,
}


def find_score(name: str, flag: str = "--score") -> type[Score]:
    return plugins.find(flag, name, SCORES, Score)


class IntraAttention(nn.Module):
    """With the scaled dot score, a Transformer encoder layer (Vaswani et al. 2017).

    Each head has its own queries, keys and values. The heads share the score's parameters.
    """

    def __init__(self, score: type[Score], width: int, heads: int, cells: int) -> None:
        super().__init__()
        self.heads = heads
        self.score = score(Sizes(width // heads, width // heads, width // heads, cells))
        self.split = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, cells: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, L, H) -> (B, L, H). Only the cells in `mask` (B, L) are attended to."""
        parts = self.split(cells).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4).flatten(1, 2)  # (B heads, L, H / heads)
        logits = self.score(query, self.score.keys(key))
        if mask is not None:
            logits = logits.where(mask.repeat_interleave(self.heads, 0)[:, None], MASKED)
        mixed = logits.softmax(-1) @ value
        mixed = mixed.unflatten(0, (-1, self.heads)).transpose(1, 2).flatten(2)
        cells = self.first_norm(cells + self.merge(mixed))
        return self.second_norm(cells + self.feed_forward(cells))

"""Attention among the cells, before the decoder attends to them."""

from torch import Tensor, nn

from captioning.attention.scores import Score, Sizes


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

    def forward(self, cells: Tensor, veil: Tensor | float = 0) -> Tensor:
        """(B, L, H) -> (B, L, H). `veil` (1, 1, L) is added to the scores."""
        parts = self.split(cells).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4).flatten(1, 2)  # (B heads, L, H / heads)
        heard = (self.score(query, self.score.keys(key)) + veil).softmax(-1) @ value
        heard = heard.unflatten(0, (-1, self.heads)).transpose(1, 2).flatten(2)
        cells = self.first_norm(cells + self.merge(heard))
        return self.second_norm(cells + self.feed_forward(cells))

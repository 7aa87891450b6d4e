"""A small Transformer decoder (Vaswani et al. 2017). Its state is its key-value cache.

pip install ./examples/decoders
captioning train soft --decoder transformer_decoder:Transformer --lr 1e-3
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.extend import AttentionOutput, Decoder, Memory, Readout

LAYERS, HEADS, POSITIONS = 2, 4, 256
Cache = tuple[Tensor, Tensor]  # keys and values, each (B, N, heads, words so far, H / heads)


class Block(nn.Module):
    """Causal self-attention and a feed-forward layer, for the newest word alone."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size))
        self.merge = nn.Linear(size, size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size)
        )

    def forward(self, x: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, 1, -1)).unbind(2)
        keys, values = torch.cat([cache[0], key], dim=3), torch.cat([cache[1], value], dim=3)
        x = x + self.merge(F.scaled_dot_product_attention(query, keys, values).flatten(2))
        return x + self.feed_forward(x), (keys, values)


class Transformer(Decoder):
    """It looks at the picture once for each word, before its last block."""

    def __init__(self, settings: Any, words: int, grid: Any) -> None:
        super().__init__(settings, words, grid)
        self.size = size = settings.hidden_size
        self.from_word = nn.Linear(settings.embedding_size, size)
        self.from_picture = nn.Linear(self.width, size)
        self.positions = nn.Embedding(POSITIONS, size)
        self.blocks = nn.ModuleList(Block(size) for _ in range(LAYERS))
        self.query_norm, self.output_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.output = nn.Linear(size, words)

    def start(self, memory: Memory, captions: int) -> list[Cache]:
        empty = memory.mean.new_zeros(len(memory.mean), captions, HEADS, 0, self.size // HEADS)
        return [(empty, empty)] * LAYERS

    def step(
        self, memory: Memory, state: Any, word: Tensor, position: Tensor, readout: Readout
    ) -> tuple[Any, Tensor, AttentionOutput]:
        x = self.from_word(self.embed(word)) + self.positions(position)
        caches = []
        for number, (block, cache) in enumerate(zip(self.blocks, state, strict=True)):
            if number == LAYERS - 1:
                attention = self.attend(memory, self.query_norm(x), position, readout)
                x = x + self.from_picture(attention.context)
            x, cache = block(x, cache)
            caches.append(cache)
        return caches, self.output(self.dropout(self.output_norm(x))), attention

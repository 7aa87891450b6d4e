"""Finding similar vectors without comparing every pair, by random projection trees.

A tree halves the vectors again and again along random directions, until each part, or leaf, is
small. Two vectors that are much closer than the rest share a leaf in nearly every tree, so it is
enough to compare within leaves. The number of comparisons then grows linearly.
"""

from collections.abc import Iterator

import numpy as np


def leaves(vectors: np.ndarray, size: int, trees: int = 8) -> Iterator[np.ndarray]:
    """Yields the row numbers of every tree's leaves, each sorted and at most `size` long."""
    random = np.random.RandomState(0)  # unlike default_rng, it is the same in every NumPy release
    for _ in range(trees if len(vectors) > size else 1):
        parts = [np.arange(len(vectors))]
        while parts:
            rows = parts.pop()
            if len(rows) <= size:
                yield rows
                continue
            first, second = vectors[rows[random.choice(len(rows), 2, replace=False)]]
            # Without the jitter, whole numbers would often tie at the cut, and part even twins.
            jitter = random.uniform(-0.01, 0.01, len(first)).astype(np.float32)
            direction = first.astype(np.float32) - second + jitter
            blocks = np.array_split(rows, len(rows) // 256 + 1)  # only a block is made float
            along = np.concatenate([vectors[block] @ direction for block in blocks])
            halves = np.array_split(rows[along.argsort(kind="stable")], 2)
            parts += [np.sort(half) for half in halves]


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(m, D) and (n, D) -> (m, n). It is exact for whole numbers."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    return (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T

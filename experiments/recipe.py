"""Which settings suit the default encoder, for soft and hard attention alike?

Each trial is run for both. A two-level factorial design finds which way each setting should move.
"""

import itertools
import math
import sys

import tyro

from captioning.cli import guarded
from experiments import trials
from experiments.trials import Row

LEVELS = {
    5000: {"epochs": (6, 12), "weight_decay": (0.25, 0.6)},
    500: {"epochs": (12, 24), "weight_decay": (0.5, 1.5)},
}
SHARED_LEVELS = {
    "hidden_size": (256, 512),
    "embedding_size": (128, 256),
    "lr": (0.004, 0.008),
    "dropout": (0.25, 0.45),
    "cell_dropout": (0.2, 0.5),
    "label_smoothing": (0.05, 0.2),
}


def factorial(images: int) -> list[Row]:
    """Eight settings in 16 runs. No setting's effect is mixed with that of another, or of a pair."""
    levels, rows = LEVELS[images] | SHARED_LEVELS, []
    for seed, signs in enumerate(itertools.product((-1, 1), repeat=4)):
        signs += tuple(map(math.prod, itertools.combinations(signs, 3)))
        chosen = {name: levels[name][sign > 0] for name, sign in zip(levels, signs, strict=True)}
        rows.append({"train_images": images, "seed": seed, **chosen})
    return rows

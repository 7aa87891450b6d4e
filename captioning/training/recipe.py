"""The one function of the data: the settings that suit its size and its captions."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from captioning.config.settings import DEFAULTS, MAX_WORDS, Tokenizer
from captioning.data import tokenizers
from captioning.data.dataset import Dataset, shuffled

Wording = Literal["formulaic", "free", "foreign"]

ADAMW = {"optimizer": "adamw", "lr": 3e-3, "schedule": "cosine", "batch_size": 16}
SCENES = ADAMW | {
    "encoder": "resnet18",
    "hidden_size": 128,
    "attention_size": 64,
    "epochs": 8,
    "captions_per_image": 2,
    "weight_decay": 0.05,
    "dropout": 0.1,
    "cell_dropout": 0.1,
    "shared_draws": False,
}


class DataStats(NamedTuple):
    """What the recipe knows of the training split."""

    images: int = 1
    captions: int = 1
    scenes: bool = False  # whether it is the built-in drawings
    tokenizer: Tokenizer = "characters"  # the one that suits the captions
    unrepeated: int = 2  # the words in the shortest phrases that a caption seldom repeats
    length: int = 0  # the words that 95% of the captions stay within
    wording: Wording | None = None  # to a model that is being fine-tuned

    @classmethod
    def of(
        cls, dataset: Dataset, images: int | None, scenes: bool, known: Collection[str] = ()
    ) -> "DataStats":
        """For `images` of the training images. `known` is the starting model's vocabulary."""
        examples = shuffled(dataset.split("train"), "subset")
        images = max(images or len(examples), 1)
        sample = [text for e in examples[: min(images, tokenizers.SAMPLE)] for text in e.captions]
        captions = images * len(sample) // max(min(images, len(examples), tokenizers.SAMPLE), 1)
        tokenizer = tokenizers.suited_to(dataset.captions())
        texts = [tokenizers.tokenize_with_stops(text, tokenizer) for text in sample]
        length = int(np.percentile([*map(len, texts)] or [0], 95, method="lower"))
        unrepeated = tokenizers.seldom_repeated(texts)
        wording = _wording(texts, set(known)) if known else None
        return cls(images, captions, scenes, tokenizer, unrepeated, length, wording)


def recipe(data: DataStats) -> dict[str, Any]:
    """Each value is a smooth function of the data's size, so that no one image changes a run."""
    words = {
        "tokenizer": data.tokenizer,
        "min_count": round(_between(1, data.captions / 500, DEFAULTS["min_count"])),
        "max_words": math.ceil(_between(DEFAULTS["max_words"], 1.25 * data.length, MAX_WORDS)),
        "no_repeat": data.unrepeated,
    }
    if data.wording:
        return words | _for_fine_tuning(data)
    return words | (SCENES if data.scenes else _for_photographs(data.images))


def _for_photographs(images: int) -> dict[str, Any]:
    steps = images / DEFAULTS["batch_size"]  # in an epoch
    scarcity = 6000 / images
    width = 32 * round(_between(8, 8 * math.sqrt(images / 10_000), 16))
    return {
        "hidden_size": width,
        "embedding_size": width,
        "attention_size": width // 2,
        "epochs": round(_between(6, max(200 / steps, 7 * scarcity**0.25), 50)),
        "cell_dropout": round(_between(0.2, 0.4 * math.sqrt(scarcity), 0.4), 2),
        # The weights then forget in three or four epochs, at any size.
        "weight_decay": round(_between(0.05, 65 / steps, 1.0), 2),
    }


def _for_fine_tuning(data: DataStats) -> dict[str, Any]:
    """Free text is soon overfitted, and a formula is not. Another language is learnt anew."""
    epochs = math.ceil(_between(8, 3200 / data.images, 50))
    chosen = ADAMW | {"epochs": epochs, "weight_decay": 0.05, "dropout": 0.3, "cell_dropout": 0.4}
    if data.wording == "formulaic":
        return chosen | {"dropout": 0.1, "cell_dropout": 0.1}
    if data.wording == "free":
        rate = _between(1e-3, 1e-3 * math.sqrt(data.captions / 300), 3e-3)
        return chosen | {"lr": round(rate, 4), "epochs": 6}
    return chosen


def _between(low: float, value: float, high: float) -> float:
    return min(max(low, value), high)


def _wording(captions: list[list[str]], known: set[str]) -> Wording:
    """Formulaic if over nine in ten pairs of adjacent words come more than once."""
    pairs = Counter(pair for words in captions for pair in pairwise(["", *words, ""]))
    if sum(count == 1 for count in pairs.values()) < pairs.total() / 10:
        return "formulaic"
    is_known = [word in known for words in captions for word in words]
    return "free" if sum(is_known) > len(is_known) / 2 else "foreign"

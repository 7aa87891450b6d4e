"""Chooses default hyperparameters from the size of the training set and from its captions."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from captioning.config.settings import DEFAULTS, MAX_WORDS, Tokenizer
from captioning.data import tokenizers
from captioning.data.dataset import Dataset, shuffled

Wording = Literal["formulaic", "free", "foreign"]

SHORT_CAPTION = 25  # words; COCO's and Flickr8k's captions are nearly all shorter
# The ban on repeated phrases may rule out this share of the training captions,
MOST_CAPTIONS_BANNED = 0.1
# and every caption of this share of the images, for which no right caption could then be written.
MOST_IMAGES_BANNED = 0.001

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
    """The facts about the training split from which the defaults are chosen."""

    images: int = 1
    captions: int = 1
    scenes: bool = False  # whether it is the built-in drawings
    tokenizer: Tokenizer = "characters"  # the one that suits the captions
    unrepeated: int = 2  # the size of the shortest phrases that the captions do not repeat
    length: float = 0  # the number of words that a caption must be allowed
    wording: Wording | None = None  # set only when a model is being fine-tuned

    @classmethod
    def of(
        cls, dataset: Dataset, images: int | None, scenes: bool, known: Collection[str] = ()
    ) -> "DataStats":
        """Measures the training split, or a subset of `images` images from it.

        `known` is the vocabulary of the model that is being fine-tuned, if there is one.
        """
        examples = shuffled(dataset.split("train"), "subset")
        images = max(images or len(examples), 1)
        sampled = examples[: min(images, tokenizers.SAMPLE)]
        tokenizer = tokenizers.suited_to(dataset.captions())
        by_image = [
            [tokenizers.tokenize_with_stops(text, tokenizer) for text in example.captions]
            for example in sampled
        ]
        texts = [words for own in by_image for words in own]
        captions = images * len(texts) // max(len(sampled), 1)
        length, unrepeated = needed_length(texts), seldom_repeated(by_image)
        wording = _wording(texts, set(known)) if known else None
        return cls(images, captions, scenes, tokenizer, unrepeated, length, wording)


def needed_length(captions: Sequence[list[str]]) -> float:
    """Returns a limit on words that leaves the captions whole, apart from freak ones.

    Among short captions, the longest hundredth are mostly lists or several captions run together,
    and may be cut. Where long captions are a real part of the data, nearly all are kept, with a
    quarter to spare, because a model that is trained on cut captions does not learn to end them.
    """
    lengths = [len(words) for words in captions] or [0]
    most, nearly_all, all_but_freaks = np.percentile(lengths, [95, 99, 99.9], method="lower")
    if nearly_all <= SHORT_CAPTION:
        return float(max(1.25 * most, nearly_all))
    return float(1.25 * all_but_freaks)


def seldom_repeated(images: Sequence[Sequence[list[str]]]) -> int:
    """Returns the smallest phrase size, from 2 to 8, whose repeats decoding can safely ban.

    `images` holds each image's tokenized captions. A repeat is harmless to ban if it is rare, and
    if the image has another caption without one. Returns 0, for no ban, if no size is safe.
    """

    def repeats(words: list[str], size: int) -> bool:
        phrases = [tuple(words[n : n + size]) for n in range(len(words) - size + 1)]
        return len(set(phrases)) < len(phrases)

    for size in range(2, 9):
        banned = [[repeats(words, size) for words in captions] for captions in images if captions]
        is_rare = sum(map(sum, banned)) <= MOST_CAPTIONS_BANNED * sum(map(len, banned))
        if is_rare and sum(map(all, banned)) <= MOST_IMAGES_BANNED * len(banned):
            return size
    return 0


def recipe(data: DataStats) -> dict[str, Any]:
    """Returns the default settings for this data.

    They change gradually with the size of the data, so that one more image makes little difference.
    """
    words = {
        "tokenizer": data.tokenizer,
        "min_count": round(_between(1, data.captions / 500, DEFAULTS["min_count"])),
        "max_words": math.ceil(_between(DEFAULTS["max_words"], data.length, MAX_WORDS)),
        "no_repeat": data.unrepeated,
    }
    if data.wording:
        return words | _for_fine_tuning(data)
    return words | (SCENES if data.scenes else _for_photographs(data.images))


def _for_photographs(images: int) -> dict[str, Any]:
    """Returns the defaults for a new model. Less data gets fewer units and more epochs."""
    steps = images / DEFAULTS["batch_size"]  # in an epoch
    scarcity = 6000 / images
    width = 32 * round(_between(8, 8 * math.sqrt(images / 10_000), 16))
    return {
        "hidden_size": width,
        "embedding_size": width,
        "attention_size": width // 2,
        "epochs": round(_between(6, max(200 / steps, 7 * scarcity**0.25), 50)),
        "cell_dropout": round(_between(0.2, 0.4 * math.sqrt(scarcity), 0.4), 2),
        # At any size of data, decay then wears an update away in three or four epochs.
        "weight_decay": round(_between(0.05, 65 / steps, 1.0), 2),
    }


def _for_fine_tuning(data: DataStats) -> dict[str, Any]:
    """Returns the defaults for fine-tuning, which depend on the wording of the new captions.

    Free text is soon overfitted, so it gets few epochs. Formulaic captions are not, so they get
    little dropout. Captions in another language have to be learnt from the start.
    """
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
    """Classifies the captions for a model whose vocabulary is `known`.

    They are formulaic if over nine in ten of their word pairs occur more than once. Otherwise they
    are free text if the model knows most of their words, and foreign if it does not.
    """
    pairs = Counter(pair for words in captions for pair in pairwise(["", *words, ""]))
    if sum(count == 1 for count in pairs.values()) < pairs.total() / 10:
        return "formulaic"
    is_known = [word in known for words in captions for word in words]
    return "free" if sum(is_known) > len(is_known) / 2 else "foreign"

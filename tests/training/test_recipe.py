"""The default limits on decoding leave room for the captions that the data really has."""

from pathlib import Path

import numpy as np
import pytest

from captioning.data.dataset import Dataset, Example
from captioning.training.recipe import DataStats, recipe

PLAIN, REPEATING = "a cat on a mat", "a red star and a red star"


def chosen(images):
    examples = [Example(n, f"{n}.jpg", own, "train") for n, own in enumerate(images)]
    return recipe(DataStats.of(Dataset("table", Path(), examples), None, scenes=False))


def of_length(length):
    return [" ".join(f"w{n}" for n in range(length))]


@pytest.mark.parametrize(
    ("rare", "size"),
    [
        ([PLAIN], 2),
        ([REPEATING, "two red stars"], 2),  # a right caption can still be written
        ([REPEATING], 4),
        (["ha " * 20], 0),
    ],
)
def test_phrases_that_some_images_need_to_repeat_stay_allowed(rare, size):
    assert chosen([[PLAIN]] * 97 + [rare] * 3)["no_repeat"] == size


def test_phrases_that_many_captions_repeat_stay_allowed():
    assert chosen([[REPEATING, "two red stars"]] * 10)["no_repeat"] == 4


def test_long_captions_are_not_cut():
    lengths = np.random.default_rng(0).lognormal(3.5, 0.6, 500).astype(int) + 1
    assert (lengths > 1.25 * np.percentile(lengths, 95)).mean() > 0.02  # the tail is long
    assert chosen(list(map(of_length, lengths)))["max_words"] >= sorted(lengths)[-2]


@pytest.mark.parametrize("length", [24, 80])
def test_a_few_long_captions_among_short_ones_are_not_cut(length):
    assert chosen([of_length(8)] * 96 + [of_length(length)] * 4)["max_words"] >= length


def test_one_freak_caption_does_not_set_the_limit():
    assert chosen([of_length(8)] * 99 + [of_length(500)])["max_words"] == 20

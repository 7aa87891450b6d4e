"""Whether attention moves with the words. A map that sits on the main object hides that."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from captioning.evaluation.grounding import Attended, Boxes, cover

TIE = 1e-6  # masses this close differ by rounding alone


def movement(captions: Sequence[np.ndarray]) -> dict[str, float]:
    """From what each word read, (words, rows, columns). A mixture counts as its heaviest cell.

    Returns the mean number of different cells in a caption, and the share, x100, with only one.
    """
    counts = np.array([len({weights.argmax() for weights in maps}) for maps in captions])
    return {"cells_read": float(counts.mean()), "one_cell": float(100 * (counts == 1).mean())}


def swap_test(boxes: Boxes, captions: Iterable[Attended]) -> dict[str, Any]:
    """How often two objects of one caption are better served by their own maps than swapped.

    With maps A and B and boxes a and b: is ``A.a + B.b > A.b + B.a``? A tie counts a half, so a
    map that never moves scores 0.5. A kind of object counts once, at its first mention.
    """
    margins = []
    for image, words, maps in captions:
        there = boxes.objects.get(image, {})
        named: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for position, category in boxes.names.find(words):
            if category in there and category not in named:
                named[category] = maps[position], cover(there[category], *maps.shape[1:])[0]
        for (first_map, first_box), (second_map, second_box) in itertools.combinations(
            named.values(), 2
        ):
            margins.append(((first_map - second_map) * (first_box - second_box)).sum())
    outcomes = [0.5 if abs(margin) < TIE else float(margin > 0) for margin in margins]
    return {"pairs": len(outcomes), "swap": float(np.mean(outcomes)) if outcomes else None}

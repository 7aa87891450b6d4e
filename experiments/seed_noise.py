"""Where the noise between seeds comes from.

    python -m experiments.seed_noise runs/coco-wide-soft runs/coco-wide-soft-seed*

Two seeds write different captions for an image even if they are equally good models. If that is
all, runs' scores spread as the mean of so many independent images does.
"""

import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tyro
from scipy import stats

from captioning.cli import guarded
from captioning.comparison.results import FinishedRun, read_results
from captioning.evaluation.metrics import scores


def spreads(table: np.ndarray) -> dict[str, float]:
    """A two-way analysis of variance of (seeds, images) scores, as standard deviations."""
    seeds, images = table.shape
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    freedom = (seeds - 1) * (images - 1)
    of_an_image = np.sqrt(np.square(residuals).sum() / freedom)
    expected, found = of_an_image / np.sqrt(images), table.mean(1).std(ddof=1)
    return {
        "image": of_an_image,
        "expected": expected,
        "found": found,
        "p": stats.f.sf((found / expected) ** 2, seeds - 1, freedom),
    }


def analyse(runs: Sequence[FinishedRun]) -> dict[str, Any]:
    tallies = np.array([[image["tally"] for image in run.images] for run in runs])
    same = [
        a["words"] == b["words"]
        for first, second in itertools.combinations(runs, 2)
        for a, b in zip(first.images, second.images, strict=True)
    ]
    return {
        "seeds": len(runs),
        **spreads(np.array([scores(own)["cider"] for own in tallies])),
        "same_caption": 100 * np.mean(same),
        "last_epoch_kept": sum(r.summary["best_epoch"] == r.summary["epochs"] for r in runs),
    }


def main(runs: list[str], /) -> None:
    """Print JSON, with an entry for each arm of the finished `runs` that has several seeds."""
    results, arms = read_results(runs, {}), defaultdict(list)
    for result in results:
        if result.size == results[0].size:
            arms[result.arm].append(result)
    print(json.dumps({arm: analyse(own) for arm, own in arms.items() if len(own) > 1}, indent=1))


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

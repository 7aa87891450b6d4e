"""Intervals that count two kinds of noise: the seeds', and the choice of test images.

The seeds' part is Student's t over the runs. The images' part is a bootstrap of the runs' mean,
on the same resampled images for every run, so that differences are paired. The two half-widths
are added in squares. That counts their interaction twice, and so errs on the wide side.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit  # quantiles; scipy.stats takes a second to import

from captioning.evaluation.metrics import scores

LEVEL = 0.95
RESAMPLES = 1000


class Interval(NamedTuple):
    mean: float
    margin: float  # half the interval's width
    seeds: int

    @property
    def clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return abs(self.mean) > self.margin


class Measured(NamedTuple):
    """One score of one run."""

    value: float
    resampled: np.ndarray  # (RESAMPLES,)


def measure(tallies: np.ndarray) -> dict[str, Measured]:
    """Each score, from per-image tallies. CIDEr's weights stay those of the whole test set."""
    count = len(tallies)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    whole, resampled = scores(tallies.mean(0)), scores(draws @ tallies / count)
    return {name: Measured(float(whole[name]), resampled[name]) for name in whole}


def estimate(runs: Sequence[Measured]) -> Interval:
    """The mean over seeds. With one run, the margin is the images' alone."""
    values, tail = [run.value for run in runs], (1 + LEVEL) / 2
    images = ndtri(tail) * np.mean([run.resampled for run in runs], axis=0).std(ddof=1)
    return over_seeds(values, images)


def over_seeds(values: Sequence[float], images: float) -> Interval:
    """From each seed's value, and the margin that the choice of `images` gives."""
    count, tail = len(values), (1 + LEVEL) / 2
    seeds = stdtrit(count - 1, tail) * np.std(values, ddof=1) / math.sqrt(count) if count > 1 else 0
    return Interval(float(np.mean(values)), math.hypot(images, seeds), count)


def difference(first: Sequence[Measured], second: Sequence[Measured]) -> Interval:
    """`first` minus `second`, seed by seed and image by image."""
    pairs = zip(first, second, strict=True)
    return estimate([Measured(a.value - b.value, a.resampled - b.resampled) for a, b in pairs])


def over_images(values: np.ndarray, images: np.ndarray) -> dict[str, Any]:
    """The mean of `values` (words, ...), and its margin where words of one image go together.

    The variance is the cluster-robust one. A single image gives no margin.
    """
    mean, groups = values.mean(0, dtype=float), np.unique(images, return_inverse=True)[1]
    if (count := groups.max() + 1) < 2:
        return {"mean": mean.tolist(), "margin": None}
    residuals = np.zeros((count, *mean.shape))
    np.add.at(residuals, groups, values - mean)
    error = np.sqrt((residuals**2).sum(0) * count / (count - 1)) / len(values)
    return {"mean": mean.tolist(), "margin": (stdtrit(count - 1, (1 + LEVEL) / 2) * error).tolist()}

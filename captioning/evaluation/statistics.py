"""95% intervals that count two kinds of noise: the seeds', and the choice of test images."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit  # Student's quantiles; scipy.stats takes a second to import

from captioning.evaluation.metrics import scores

QUANTILE = 0.975


class Interval(NamedTuple):
    mean: float
    margin: float  # half the interval's width

    @property
    def clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return abs(self.mean) > self.margin


def interval(runs: ArrayLike, minus: ArrayLike | None = None) -> Interval:
    """The mean of an arm's scores (seeds, images), or its difference from those of `minus`.

    The arms share their images, in order, and may have any numbers of seeds. The model is a
    two-way analysis of variance: a score is the arm's mean plus an effect of the seed, an effect
    of the image, and their interaction. The spread over images and the spread over seeds each
    hold the interaction, so it is taken out of the second:

        margin^2 = t_images^2 V_images + t_seeds^2 max(0, V_seeds - V_interaction)

    Each V is a variance of the mean, and t_seeds has Welch's degrees of freedom. An arm with one
    seed has no V_seeds, so the margin leaves out how good a model another seed would be.
    """
    arms = [np.array(arm, float, ndmin=2) for arm in (runs, minus) if arm is not None]
    by_image = arms[0].mean(0) - (0 if minus is None else arms[1].mean(0))
    images, seeded = len(by_image), [arm for arm in arms if len(arm) > 1]
    square = stdtrit(images - 1, QUANTILE) ** 2 * by_image.var() / (images - 1) if images > 1 else 0
    seeds = np.array([arm.mean(1).var(ddof=1) / len(arm) for arm in seeded])
    if (excess := seeds.sum() - sum(map(_interaction, seeded))) > 0:
        freedom = seeds.sum() ** 2 / (seeds**2 / [len(arm) - 1 for arm in seeded]).sum()
        square += stdtrit(freedom, QUANTILE) ** 2 * excess
    return Interval(float(by_image.mean()), math.sqrt(square))


def seed_deviation(runs: ArrayLike) -> float | None:
    """Returns the sample standard deviation of the seeds' mean scores, or None for a single seed.

    `runs` is (seeds, images). The deviation says how much one run differs from the next, while
    the interval says how well the mean of all runs is known.
    """
    by_seed = np.array(runs, float, ndmin=2).mean(1)
    return float(by_seed.std(ddof=1)) if len(by_seed) > 1 else None


def _interaction(arm: np.ndarray) -> float:
    """The variance that the interaction of seeds and images gives the mean of `arm`."""
    residuals = arm - arm.mean(0) - arm.mean(1, keepdims=True) + arm.mean()
    return (residuals**2).mean() / max(1, (arm.shape[0] - 1) * (arm.shape[1] - 1))


def image_scores(tallies: np.ndarray) -> dict[str, np.ndarray]:
    """For each metric, a value for each image. Their mean is the corpus's score.

    For CIDEr and ROUGE-L these are the images' own scores. BLEU is no mean over images, so it gets
    the jackknife's pseudo-values.
    """
    others = len(tallies) - 1
    whole, without = scores(tallies.mean(0)), scores((tallies.sum(0) - tallies) / max(1, others))
    return {name: whole[name] + others * (x.mean() - x) for name, x in without.items()}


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
    return {"mean": mean.tolist(), "margin": (stdtrit(count - 1, QUANTILE) * error).tolist()}

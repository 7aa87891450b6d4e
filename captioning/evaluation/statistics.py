"""95% confidence intervals that allow for chance in both the seeds and the choice of images."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit  # Student's quantiles; scipy.stats takes a second to import

from captioning.evaluation import metrics

QUANTILE = 0.975


class Interval(NamedTuple):
    mean: float
    margin: float  # half the interval's width

    @property
    def clear(self) -> bool:
        """Whether the interval excludes zero."""
        return abs(self.mean) > self.margin


def interval(runs: ArrayLike, minus: ArrayLike | None = None) -> Interval:
    """Returns the mean of one model's (seeds, images) scores, or its difference from `minus`.

    Both must have the same images in the same order, and may have any numbers of seeds. The method
    is a two-way analysis of variance: a score is the model's mean plus an effect of the seed, an
    effect of the image, and their interaction. The spread over images and the spread over seeds
    both include the interaction, so it is subtracted from the second to count it only once:

        margin^2 = t_images^2 V_images + t_seeds^2 max(0, V_seeds - V_interaction)

    Each V is a variance of the mean, and t_seeds has Welch's degrees of freedom. A model with one
    seed has no V_seeds, so its margin does not allow for how much another seed would differ.
    """
    arms = [np.array(arm, float, ndmin=2) for arm in (runs, minus) if arm is not None]
    by_image = arms[0].mean(0) - (0 if minus is None else arms[1].mean(0))
    images, seeded = len(by_image), [arm for arm in arms if len(arm) > 1]
    square = stdtrit(images - 1, QUANTILE) ** 2 * by_image.var() / (images - 1) if images > 1 else 0
    seeds = np.array([arm.mean(1).var(ddof=1) / len(arm) for arm in seeded])
    excess = seeds.sum() - sum(map(_interaction, seeded))
    if excess > 0:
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
    """Returns the variance of the mean of `arm` that is due to the seed-by-image interaction."""
    residuals = arm - arm.mean(0) - arm.mean(1, keepdims=True) + arm.mean()
    return (residuals**2).mean() / max(1, (arm.shape[0] - 1) * (arm.shape[1] - 1))


def image_scores(
    tallies: np.ndarray, scores: Callable[[np.ndarray], dict[str, np.ndarray]] = metrics.scores
) -> dict[str, np.ndarray]:
    """Returns, for each metric, one value per image. Their mean is the score of the whole corpus.

    For CIDEr and ROUGE-L these are the images' own scores. BLEU is not a mean over images, so its
    values are jackknife pseudo-values, from the corpus's score with each image left out in turn.
    `scores` computes the metrics from tallies that are averaged over images.
    """
    others = len(tallies) - 1
    whole, without = scores(tallies.mean(0)), scores((tallies.sum(0) - tallies) / max(1, others))
    return {name: whole[name] + others * (x.mean() - x) for name, x in without.items()}


def over_images(values: np.ndarray, images: np.ndarray) -> dict[str, Any]:
    """Returns the mean of (words, ...) `values`, and the margin of its 95% interval.

    `images` says which image each word is from. Words of one image are not independent, so the
    variance is the cluster-robust estimate. With a single image, the margin is None.
    """
    mean, groups = values.mean(0, dtype=float), np.unique(images, return_inverse=True)[1]
    count = groups.max() + 1
    if count < 2:
        return {"mean": mean.tolist(), "margin": None}
    residuals = np.zeros((count, *mean.shape))
    np.add.at(residuals, groups, values - mean)
    error = np.sqrt((residuals**2).sum(0) * count / (count - 1)) / len(values)
    return {"mean": mean.tolist(), "margin": (stdtrit(count - 1, QUANTILE) * error).tolist()}

import numpy as np
import pytest
from scipy import stats

from captioning.evaluation.metrics import CIDER
from captioning.evaluation.statistics import Measured, difference, estimate, measure, over_images


def measured(per_image):
    tallies = np.ones((len(per_image), 11))
    tallies[:, CIDER] = per_image / 100
    return measure(tallies)["cider"]


def test_seeds_alone_give_students_interval():
    found = estimate([Measured(value, np.full(9, value)) for value in (1.0, 2.0, 6.0)])
    expected = stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(expected)


def test_one_seed_gives_the_images_interval_and_pairing_cancels_it():
    images = np.random.default_rng(0).gamma(2, 35, 400)
    assert estimate([measured(images)]).margin == pytest.approx(1.96 * stats.sem(images), rel=0.08)
    gap = difference([measured(images + 1)], [measured(images)])
    assert (gap.mean, gap.margin, gap.clear) == (pytest.approx(1), pytest.approx(0, abs=1e-9), True)


@pytest.mark.parametrize(("seeds", "images"), [(5, 0.1), (0.1, 30), (2, 15)])
def test_coverage_at_three_seeds(seeds, images):
    """Each trial draws new seeds and new, skewed, images. The true means are 70 and 67."""
    rng, trials, count = np.random.default_rng(0), 400, 60
    draws = rng.multinomial(count, np.full(count, 1 / count), 300) / count
    covered = np.zeros(2)
    for _ in range(trials):
        difficulty = images * (rng.gamma(4, 0.5, count) - 2)
        arms = []
        for mean in (70, 67):
            own = mean + difficulty + rng.normal(0, images / 2, count)
            runs = own + rng.normal(0, seeds, (3, 1)) + rng.normal(0, images / 4, (3, count))
            arms.append([Measured(run.mean(), draws @ run) for run in runs])
        one, gap = estimate(arms[0]), difference(*arms)
        covered += abs(one.mean - 70) < one.margin, abs(gap.mean - 3) < gap.margin
    assert all(0.925 < share < 0.999 for share in covered / trials)


def test_an_interval_over_images_covers_although_their_words_go_together():
    rng, images = np.random.default_rng(0), np.repeat(np.arange(30), [1, 2, 6] * 10)
    values = rng.normal(size=(30, 2000))[images] + 0.3 * rng.normal(size=(len(images), 2000))
    found = over_images(values, images)
    assert 0.92 < np.mean(np.abs(found["mean"]) < found["margin"]) < 0.97
    assert over_images(np.ones(3), np.zeros(3)) == {"mean": 1, "margin": None}

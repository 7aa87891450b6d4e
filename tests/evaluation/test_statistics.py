import numpy as np
import pytest
from scipy import stats

from captioning.evaluation.metrics import CIDER, References, summarise
from captioning.evaluation.statistics import image_scores, interval, over_images


def ends(found):
    return found.mean - found.margin, found.mean + found.margin


def test_seeds_alone_give_students_interval_and_welchs():
    first, second = [1, 2, 6, 3, 4], [0, 9, 2]
    tables = [np.outer(arm, np.ones(9)) for arm in (first, second)]
    student, welch = stats.ttest_1samp(first, 0), stats.ttest_ind(first, second, equal_var=False)
    assert ends(interval(tables[0])) == pytest.approx(student.confidence_interval())
    assert ends(interval(*tables)) == pytest.approx(welch.confidence_interval())


def test_one_seed_gives_the_paired_interval_over_images():
    first, second = np.random.default_rng(0).gamma(2, 35, (2, 400))
    paired = stats.ttest_rel(first, second)
    assert ends(interval([first], [second])) == pytest.approx(paired.confidence_interval())
    assert interval([first + 1], [first]) == pytest.approx((1, 0), abs=1e-9)


@pytest.mark.parametrize("counts", [(5, 5), (5, 3), (3, 3)])
@pytest.mark.parametrize("seed_effect", [0, 3, 20])
def test_coverage_and_width(counts, seed_effect):
    """Each trial draws new seeds and new, skewed, images. The true means are 90 and 87.

    As on COCO, images differ by 70, and two runs' scores for one image by 32 each.
    """
    rng, found = np.random.default_rng(0), []
    for _ in range(1000):
        difficulty, arms = rng.gamma(2, 50, 100) - 100, []
        for mean, count in zip((90, 87), counts, strict=True):
            own = mean + difficulty + rng.normal(0, 14, 100)
            arms.append(
                own + rng.normal(0, seed_effect, (count, 1)) + rng.normal(0, 32, (count, 100))
            )
        found.append([interval(arms[0]), interval(*arms)])
    means, margins = np.moveaxis(found, 2, 0)
    coverage = (abs(means - [90, 3]) < margins).mean(0)
    assert ((coverage > 0.93) & (coverage < 0.98)).all()
    if not seed_effect:  # where counting the interaction twice would widen it most
        assert (np.median(margins, axis=0) < 1.15 * 1.96 * means.std(0)).all()


def test_bleus_interval_is_that_of_a_bootstrap():
    rng = np.random.default_rng(0)
    captions = [
        [list(rng.choice(list("abcd"), rng.integers(5, 12))) for _ in range(4)] for _ in range(300)
    ]
    tallies = References([image[1:] for image in captions]).tally([image[0] for image in captions])
    found = image_scores(tallies)
    assert found["cider"] == pytest.approx(100 * tallies[:, CIDER])
    resampled = [summarise(rng.choice(tallies, 300))["bleu4"] for _ in range(2000)]
    mean, margin = interval([found["bleu4"]])
    assert mean == pytest.approx(summarise(tallies)["bleu4"])
    assert margin == pytest.approx(1.96 * np.std(resampled), rel=0.05)


def test_an_interval_over_images_covers_although_their_words_go_together():
    rng, images = np.random.default_rng(0), np.repeat(np.arange(30), [1, 2, 6] * 10)
    values = rng.normal(size=(30, 2000))[images] + 0.3 * rng.normal(size=(len(images), 2000))
    found = over_images(values, images)
    assert 0.92 < np.mean(np.abs(found["mean"]) < found["margin"]) < 0.97
    assert over_images(np.ones(3), np.zeros(3)) == {"mean": 1, "margin": None}

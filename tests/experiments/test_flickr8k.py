import csv
import gzip
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

from captioning import CaptioningError
from captioning.evaluation.meteor import meteor_score
from captioning.evaluation.metrics import References
from captioning.training import final_evaluation
from experiments import flickr8k, flickr8k_tables, literature_scores, study
from experiments.study_results import COLUMNS, Results, by_arm


def words(*texts):
    return [text.split() for text in texts]


def test_bleu_without_the_brevity_penalty_is_the_mean_precision():
    references = References([words("a black dog runs on the wet sand"), words("two men sit down")])
    tallies = references.tally(words("a black dog runs on grass", "two men sit down"))
    found = literature_scores.bleu_both_ways(tallies.mean(0))
    precisions = [9 / 10, 7 / 8, 5 / 6, 3 / 4]
    for n in (1, 2, 3, 4):
        plain = 100 * math.prod(precisions[:n]) ** (1 / n)
        assert found[f"bleu{n}_unpenalised"] == pytest.approx(plain)
        assert found[f"bleu{n}"] == pytest.approx(plain * math.exp(1 - 12 / 10))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_meteor_from_its_counts_is_what_the_program_itself_prints():
    captions = words("a dog runs", "two kids are playing with the ball", "a man", "a red car")
    references = [
        words("a dog runs", "a puppy"),
        words("two children play with a ball", "kids in a park"),
        words("the woman is next to a bicycle", "a guy rides a bike"),
        words("an automobile that is red"),
    ]
    counts = literature_scores.meteor_statistics(captions, references)
    expected = meteor_score(captions, references)["meteor"]
    assert literature_scores.meteor(counts.mean(0))["meteor"] == pytest.approx(expected)


def test_a_small_study_has_the_columns_of_cocos_and_no_row_of_the_papers(
    tiny, tmp_path, monkeypatch
):
    sizes = {name: x for name, x in tiny.items() if name not in ("data", "wandb")} | {"epochs": 1}
    monkeypatch.setattr(study, "QUICK", sizes)
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    monkeypatch.setattr(study, "report", lambda *_, **options: None)
    monkeypatch.setattr(literature_scores, "run_meteor", lambda *_: None)  # as without Java
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")  # so that it is put back afterwards
    arms, out = ("paper-soft", "paper-hard"), tmp_path / "study"
    flags = flickr8k.Flags(tiny["data"], arms, seeds=1, quick=True, out=out, wandb="off")
    flickr8k.STUDY.run(flags)
    with gzip.open(out / "captions.csv.gz", "rt") as file:
        assert tuple(next(csv.reader(file))) == COLUMNS
    results = Results(out)
    scores = by_arm(literature_scores.read(results), "bleu1")
    for run in results.runs:
        own = scores[run["arm"], run["test"]["readout"]]
        assert own.mean() == pytest.approx(run["test"]["bleu1"], abs=0.05)
    text = (out / "tables.md").read_text("utf-8")
    assert "hard − soft" in text and "Xu et al." not in text
    with pytest.raises(CaptioningError, match="other test images than Flickr8k"):
        flickr8k.STUDY.run(replace(flags, quick=False, out=None))


def test_the_committed_scores_are_those_of_the_committed_captions():
    results = Results(flickr8k_tables.COMMITTED)
    scores = flickr8k_tables.Scores(results)
    assert scores.paper  # so the images are those of the official test split
    for key, bleu in results.scores("bleu4").items():
        np.testing.assert_allclose(scores.of["bleu4"][key], bleu, atol=0.06)
        assert (scores.of["bleu4_unpenalised"][key].mean(1) > bleu.mean(1) - 0.01).all()
        assert scores.of["meteor"][key].shape == bleu.shape

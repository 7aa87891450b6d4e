import re
from collections import Counter

import numpy as np
import pytest

from experiments import flickr8k, soft_vs_hard, tables
from experiments.study_results import Results, read_rows

each_study = pytest.mark.parametrize(
    ("study", "images"),
    [(soft_vs_hard.STUDY, 2000), (flickr8k.STUDY, 1000)],
    ids=["coco", "flickr"],
)


@pytest.fixture(scope="module")
def published():
    return tables.published()


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: str(page.relative_to(tables.ROOT)))
def test_the_tables_are_those_that_the_committed_results_give(page, published):
    text = page.read_text("utf-8")
    assert tables.filled(text, published) == text, "run make study ARGS=--tables-only"
    altered = tables.MARKED.sub(lambda mark: re.sub(r"\.\d", ".x", mark[0]), text)
    assert tables.filled(altered, published) != altered


@each_study
def test_a_committed_study_has_every_run(study, images):
    runs, arms = Results(study.committed).runs, study.arms
    planned = [(arm, seed) for arm in sorted(arms) for seed in range(arms[arm].seeds)]
    assert [(run["arm"], run["seed"]) for run in runs] == planned


@each_study
def test_a_committed_study_has_every_arm_and_every_caption_once(study, images):
    results, arms = Results(study.committed), study.arms
    assert {run["arm"] for run in results.runs} == arms.keys()
    rows = read_rows(results.captions_file)
    assert Counter((row["arm"], int(row["seed"]), row["readout"]) for row in rows) == {
        (run["arm"], run["seed"], readout): images
        for run in results.runs
        for readout in (run["test"]["readout"], *arms[run["arm"]].other_readouts)
    }
    assert len({run["provenance"]["data"] for run in results.runs}) == 1


@each_study
def test_each_committed_run_has_the_settings_that_won_its_search(study, images):
    searched = [run for run in Results(study.committed).runs if run["arm"] in study.search.varied]
    assert {run["arm"] for run in searched} == study.search.varied.keys()
    for run in searched:
        chosen = study.search.best(run["arm"])
        assert all(run["settings"][name] == chosen[name] for name in chosen.keys() - {"preset"})


@each_study
def test_the_committed_captions_scores_average_to_what_each_run_reported(study, images):
    results = Results(study.committed)
    for metric in ("cider", "bleu4"):
        scores = results.scores(metric)
        for run in results.runs:
            own = scores[run["arm"], run["test"]["readout"]][run["seed"]]
            assert len(own) == run["test"]["images"] == images
            assert np.mean(own) == pytest.approx(run["test"][metric], abs=0.01)

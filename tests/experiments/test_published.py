import csv
import gzip
import re
from collections import Counter

import numpy as np
import pytest

from experiments import tables
from experiments.soft_vs_hard import ARMS
from experiments.study_results import Results


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_that_the_committed_results_give(page):
    text = page.read_text("utf-8")
    assert tables.filled(text) == text, "run make study ARGS=--tables-only"
    altered = tables.MARKED.sub(lambda mark: re.sub(r"\.\d", ".x", mark[0]), text)
    assert tables.filled(altered) != altered


def test_the_committed_study_has_every_run_and_every_caption_once():
    results = Results()
    planned = [(arm, seed) for arm in sorted(ARMS) for seed in range(ARMS[arm].seeds)]
    assert [(run["arm"], run["seed"]) for run in results.runs] == planned
    with gzip.open(results.captions_file, "rt", encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        captions = Counter((row["arm"], int(row["seed"]), row["readout"]) for row in rows)
    assert captions == {
        (run["arm"], run["seed"], readout): 2000
        for run in results.runs
        for readout in (run["test"]["readout"], *ARMS[run["arm"]].other_readouts)
    }
    assert len({run["provenance"]["data"] for run in results.runs}) == 1


def test_the_committed_captions_scores_average_to_what_each_run_reported():
    results = Results()
    for metric in ("cider", "bleu4"):
        scores = results.scores(metric)
        for run in results.runs:
            own = scores[run["arm"], run["test"]["readout"]][run["seed"]]
            assert len(own) == run["test"]["images"] == 2000
            assert np.mean(own) == pytest.approx(run["test"][metric], abs=0.01)

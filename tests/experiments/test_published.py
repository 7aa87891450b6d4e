import json
import re

import numpy as np
import pytest

from experiments import tables
from experiments.study_results import Results


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_that_the_committed_results_give(page):
    text = page.read_text("utf-8")
    assert tables.filled(text) == text, "run make study ARGS=--tables-only"
    altered = tables.MARKED.sub(lambda mark: re.sub(r"\.\d", ".x", mark[0]), text)
    assert tables.filled(altered) != altered


def test_the_committed_captions_scores_average_to_what_each_run_reported():
    results = Results()
    assert results.runs == json.loads(results.runs_file.read_text()) != []
    for metric in ("cider", "bleu4"):
        scores = results.scores(metric)
        for run in results.runs:
            own = scores[run["arm"], run["test"]["readout"]][run["seed"]]
            assert len(own) == run["test"]["images"] == 2000
            assert np.mean(own) == pytest.approx(run["test"][metric], abs=0.01)

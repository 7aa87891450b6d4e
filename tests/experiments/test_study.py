import csv
import gzip
import json
import shutil
from dataclasses import replace

import pytest
import torch

from captioning import CaptioningError, Config
from captioning.data import scenes
from captioning.training.planning import resolve
from experiments import estimators, paper_search, soft_vs_hard, trials
from experiments.soft_vs_hard import Arm, Flags, run_study
from experiments.study_results import Results


@pytest.fixture
def small_study(tiny, tmp_path, monkeypatch):
    sizes = {name: x for name, x in tiny.items() if name not in ("data", "wandb")} | {"epochs": 1}
    arms = {"soft": Arm(2), "hard": Arm(1, ("marginal",))}
    monkeypatch.setattr(soft_vs_hard, "QUICK", sizes)
    monkeypatch.setattr(soft_vs_hard, "ARMS", arms)
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")  # so that it is put back afterwards
    return Flags(tiny["data"], tuple(arms), quick=True, out=tmp_path / "study", wandb="off")


def test_a_study_keeps_every_caption_and_trains_only_what_its_results_lack(small_study, tmp_path):
    out = small_study.out
    run_study(replace(small_study, seeds=1))
    own = json.loads((out / "hard-0" / "eval" / "test-marginal-scores.json").read_text())
    assert (out / "report.html").exists()
    for lost in ("soft-0", "hard-0"):
        shutil.rmtree(out / lost)

    run_study(small_study)
    assert [folder.name for folder in out.glob("*-[0-9]")] == ["soft-1"]
    with gzip.open(out / "captions.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4 * 7
    marginal = [row for row in rows if row["readout"] == "marginal"]
    for metric in ("cider", "bleu4"):
        mean = sum(float(row[metric]) for row in marginal) / 7
        assert mean == pytest.approx(own[metric], abs=0.01)
    assert f"{own['cider']:.1f} ±" in (out / "tables.md").read_text()

    scenes.write_scenes(tmp_path / "other", {"train": 9, "val": 2, "test": 3})
    with pytest.raises(CaptioningError, match="other test images"):
        run_study(replace(small_study, data=str(tmp_path / "other")))


def test_the_report_compares_with_soft_though_its_first_folder_is_lost(small_study):
    run_study(small_study)
    shutil.rmtree(small_study.out / "soft-0")
    run_study(small_study)
    assert "hard − soft" in (small_study.out / "report.html").read_text("utf-8")


@pytest.mark.parametrize("own", [False, True])
def test_other_data_adds_nothing_to_the_committed_results(own, tiny, tmp_path, monkeypatch):
    """A study in a folder of its own would still have to finish the committed search."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")
    monkeypatch.setattr(trials, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(soft_vs_hard, "COMMITTED", tmp_path / "results" / "study")
    arm, out = ("paper-soft", tmp_path / "mine") if own else ("soft", None)
    with pytest.raises(CaptioningError, match="other test images than coco-wide"):
        run_study(Flags(tiny["data"], (arm,), out=out, wandb="off"))
    assert not (tmp_path / "results").exists()


def test_a_copy_with_the_right_ids_must_also_have_the_photographs(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")
    monkeypatch.setattr(trials, "require_coco_wide", lambda *_: None)
    monkeypatch.setattr(soft_vs_hard, "COMMITTED", tmp_path / "results")
    monkeypatch.setattr(soft_vs_hard.tables, "publish", lambda: pytest.fail("it was not refused"))
    key = {"arm": "soft", "seed": 0}
    lost = {"readout": "expected", "image_id": "lost", "caption": "a cat", "cider": 1, "bleu4": 0}
    Results(tmp_path / "results").add(key, [key | lost])
    with pytest.raises(CaptioningError, match="holds a study on other test images"):
        run_study(Flags(tiny["data"], ("soft",), seeds=1, wandb="off"))


def test_captions_of_a_run_that_was_stopped_before_its_summary_do_not_count(tmp_path):
    row = {"readout": "expected", "image_id": 1, "caption": "a cat", "bleu4": 0}
    results = Results(tmp_path)
    results.add({"arm": "soft", "seed": 0}, [row | {"arm": "soft", "seed": 0, "cider": 10}])
    before = results.runs_file.read_bytes()
    results.add({"arm": "soft", "seed": 1}, [row | {"arm": "soft", "seed": 1, "cider": 20}])
    results.runs_file.write_bytes(before)

    again = Results(tmp_path)
    again.add({"arm": "soft", "seed": 1}, [row | {"arm": "soft", "seed": 1, "cider": 30}])
    assert Results(tmp_path).scores("cider")["soft", "expected"].tolist() == [[10], [30]]


def test_the_papers_arms_get_searches_of_one_size():
    assert len({len(tried) for tried in paper_search.CANDIDATES.values()}) == 1


def test_the_ladders_baseline_is_what_words_of_the_usual_cost_would_earn():
    rung = estimators.ladder("xu")["+ reward to go"]
    estimator = estimators.MovingAverageToGo(resolve(Config(**rung)))
    estimator.baseline.fill_(-2)

    class Caption:
        log_prob = torch.tensor([[[-1.0, -2, -6, 0]]])
        mask = log_prob < 0

    reward, baseline = estimator.reward_and_baseline(Caption)
    assert reward.tolist() == [[[-9, -8, -6, 0]]]
    assert baseline.tolist() == [[[-6, -4, -2, 0]]]
    assert estimator.baseline.item() == pytest.approx(0.9 * -2 + 0.1 * -3)

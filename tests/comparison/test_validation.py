"""Reports on the validation split, and on runs whose plug-ins must be imported to score them."""

import json
import re
import shutil

import pytest

import captioning
from captioning import CaptioningError, Config
from captioning.runs.folder import Run
from captioning.training import final_evaluation
from tests.runs.test_released_formats import old  # noqa: F401 (a fixture)
from tests.support import altered, snapshot


@pytest.fixture
def own(runs, tmp_path):
    """Copies of the shared runs, as scoring the validation split writes into them."""
    return [Run(shutil.copytree(runs / kind, tmp_path / kind)) for kind in ("soft", "hard")]


def test_a_validation_report_has_the_scores_that_chose_the_best_epoch(own, cli, tmp_path):
    arguments = [
        "report",
        *(f"{run.folder.name}={run.folder}" for run in own),
        "--readouts",
        "marginal",
    ]
    first = cli(*arguments, split="val", out=tmp_path / "r.html")
    study = json.loads((tmp_path / "r-files" / "study.json").read_text())
    soft, hard, marginal = (row["scores"]["cider"]["mean"] for row in study["cells"])
    assert [soft, hard] == pytest.approx([run.summary()["val_cider"] for run in own])
    assert (study["split"], study["val_images"]) == ("val", 6)
    assert "Split: val" in (tmp_path / "r-files" / "scores.tex").read_text()
    assert "6 validation images" in first.out and "validation CIDEr" in study["verdict"]

    again = cli(*arguments, split="val", out=tmp_path / "r.html")
    assert (first.err.count("Scoring"), again.err.count("Scoring")) == (3, 0)
    assert again.out == first.out
    scores = captioning.evaluate(own[1].folder, "val", readout="marginal")
    assert marginal == pytest.approx(scores["cider"])


def test_nothing_of_the_test_split_reaches_a_validation_report(own, tmp_path):
    folders, page = [run.folder for run in own], tmp_path / "report" / "r.html"
    captioning.report(folders, page)  # whose files the next report must replace
    captioning.report(folders, page, split="val")
    before = snapshot(page.parent)
    for run in own:
        for file in run.evaluations.glob("test-*"):
            file.unlink()
        run.summary_file.write_text(json.dumps(run.summary() | {"test": {}}))
    shutil.rmtree(page.parent)
    captioning.report(folders, page, split="val")
    assert snapshot(page.parent) == before
    assert not re.search("test[ _](image|cider|split)", page.read_text("utf-8"), re.IGNORECASE)


def test_scores_of_an_earlier_model_are_not_reused(own, tmp_path):
    soft, hard = own
    captioning.evaluate(hard.folder, "val")
    for file in hard.evaluations.glob("val-*"):
        shutil.copy(file, soft.evaluations)
    (row,) = captioning.report(soft.folder, tmp_path / "r.html", split="val")["cells"]
    assert row["readout"] == "expected"


def test_a_starting_model_is_shown_on_the_validation_images_of_its_fine_tuned_run(
    own, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    parent, tuned = own[0].folder, tmp_path / "tuned"
    fewer = {"epochs": 1, "train_images": 8, "val_images": 4}
    captioning.train(Config("soft", **tiny | fewer, init=parent, out=tuned))
    study = captioning.report({"a": [parent], "b": [tuned]}, tmp_path / "r.html", split="val")
    epoch_0 = next(row["val_cider"] for row in Run(tuned).metrics() if "val_cider" in row)
    found = {row["arm"]: row["cider_by_seed"][0] for row in study["cells"]}
    assert found == pytest.approx({"a": epoch_0, "b": Run(tuned).summary()["val_cider"]})
    assert study["val_images"] == 4


def test_runs_of_earlier_releases_are_reported_on_their_validation_split(old, tmp_path):  # noqa: F811
    arms = {f"format {n}": [old / str(n) / "hard"] for n in range(1, 6)}
    study = captioning.report(arms, tmp_path / "r.html", split="val")
    for row in study["cells"]:
        then = Run(arms[row["arm"]][0]).summary()["val_cider"]
        assert row["cider_by_seed"] == [pytest.approx(then)]
    assert len(study["cells"]) == len(arms)


def test_only_held_out_splits_are_reported_on(runs, tmp_path):
    with pytest.raises(CaptioningError, match="Choose from: val, test"):
        captioning.report(runs / "soft", tmp_path / "r.html", split="train")


def test_a_run_with_a_plug_in_is_scored_once_it_is_trusted(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    run, page = tmp_path / "run", tmp_path / "r.html"
    small = tiny | {"epochs": 1, "train_images": 4}
    decoder = "examples.decoders.coverage_decoder:Coverage"  # which has no marginal
    captioning.train(Config("hard", **small, decoder=decoder, out=run))
    assert cli("report", run, out=page).code == 0  # this loads no model
    for flags in (["--readouts", "expected"], ["--readouts", "marginal"], ["--split", "val"]):
        refused = cli("report", run, *flags, out=page)
        assert refused.code == 1 and "add --trust" in refused.err
        assert cli("report", run, *flags, "--trust", out=page).code == 0
    study = captioning.report(run, page, readouts=["sample", "marginal"], trust=True)
    assert [row["readout"] for row in study["cells"]] == ["argmax", "sample"]


def test_every_notation_gives_the_standard_deviation_over_seeds(runs, cli, tmp_path):
    """Two values that are d apart have a sample standard deviation of d / sqrt(2)."""
    seeds = [runs / "soft", altered(runs / "hard", tmp_path / "second", seed=1)]
    first, second = (Run(run).summary()["test"]["cider"] for run in seeds)
    deviation = f"{abs(first - second) / 2**0.5:.1f}"
    assert deviation != "0.0"
    named = [*(f"two={run}" for run in seeds), f"one={runs / 'hard'}"]
    printed = cli("report", *named, out=tmp_path / "r.html").out
    files = ("r.html", "r-files/scores.md", "r-files/scores.tex")
    for text in (printed, *((tmp_path / name).read_text("utf-8") for name in files)):
        assert f" (SD {deviation})" in text
    header, two, one = (tmp_path / "r-files/scores.csv").read_text().splitlines()
    assert header.endswith("CIDEr,CIDEr margin,CIDEr SD")
    assert two.endswith(f",{deviation}") and one.endswith(",")
    assert f"{deviation} and n/a" in (tmp_path / "r-files/differences.csv").read_text()

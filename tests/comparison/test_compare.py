import json

import pytest

from captioning import CaptioningError
from captioning.training import pipeline
from experiments import compare
from tests.support import flags, snapshot


@pytest.fixture
def study(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "OVERLAYS", 0)
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")  # so that it is put back afterwards
    return lambda *words: compare.main([*flags(tiny | {"epochs": 1, "out": tmp_path}), *words])


def cells(folder):
    content = json.loads((folder / "toy-compare-files" / "study.json").read_text())
    return [(cell["arm"], cell["train_images"], cell["seeds"]) for cell in content["cells"]]


def test_a_dry_run_trains_nothing(study, tmp_path, capsys):
    study("--dry-run", "--seeds", "3")
    assert "12 of 12 runs are left: about" in capsys.readouterr().out
    assert not snapshot(tmp_path)


def test_a_stopped_study_reports_and_then_goes_on(study, tmp_path, monkeypatch):
    words = [
        "--seeds",
        "2",
        "--sizes",
        "4",
        "8",
        "--arms",
        "none",
        "--arm",
        "mine=hard --score dot",
    ]

    def first_seed_only(config):
        if config.seed:
            raise KeyboardInterrupt
        pipeline.train(config)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compare, "train", first_seed_only)
        study(*words)
    assert cells(tmp_path) == [(arm, size, [0]) for size in (8, 4) for arm in ("none", "mine")]
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/model.safetensors")}
    study(*words)
    assert cells(tmp_path) == [(arm, size, [0, 1]) for size in (8, 4) for arm in ("none", "mine")]
    assert len(before) == 4 and all(path.stat().st_mtime_ns == before[path] for path in before)
    assert (tmp_path / "toy-compare-files" / "score-by-size.pdf").exists()


def test_it_aims_at_the_folders_that_training_makes(toy):
    jobs = compare.plan(compare.Flags(sizes=[33]), ["--data", str(toy)])
    assert [str(job.run.folder) for job in jobs] == [
        f"runs/toy-{arm}" for arm in ("soft", "hard", "none", "random")
    ]


@pytest.mark.parametrize(
    "words", [["--arm", "nameless"], ["--arm", "same=soft"], ["--sizes", "999"], ["--arms", "firm"]]
)
def test_mistakes_come_before_any_training(study, tmp_path, words):
    with pytest.raises(CaptioningError):
        study(*words)
    assert not snapshot(tmp_path)

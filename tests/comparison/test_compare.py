import inspect
import json
import shutil
import sys
from pathlib import Path

import pytest

from captioning import CaptioningError
from captioning.cli import compare
from captioning.comparison import jobs, running
from captioning.comparison.labels import short_labels
from captioning.comparison.results import read_results
from captioning.comparison.study import pool_runs
from captioning.runs.folder import Run
from captioning.training import final_evaluation, pipeline, planning
from tests.extend.parts import Peaked
from tests.support import altered, flags, snapshot


@pytest.fixture
def study(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")  # so that it is put back afterwards
    return lambda *words: compare.run_compare(
        [*flags(tiny | {"epochs": 1, "out": tmp_path}), *words]
    )


def study_rows(folder):
    content = json.loads((folder / "toy-compare-files" / "study.json").read_text())
    return [(row["arm"], row["train_images"], row["seeds"]) for row in content["cells"]]


def test_a_dry_run_trains_nothing(study, tmp_path, capsys):
    study("--dry-run", "--seeds", "3")
    assert "12 of 12 runs are left." in capsys.readouterr().out
    assert not snapshot(tmp_path)


def test_a_stopped_study_reports_and_then_goes_on(study, tmp_path, monkeypatch, capsys):
    words = ["--seeds=2", "--sizes", "4", "8", "--arms", "none", "--arm=mine=hard --score dot"]
    monkeypatch.setattr(planning, "recipe", lambda data: {"beam": 1 + data.images // 2})

    def first_seed_only(config):
        if config.seed:
            raise KeyboardInterrupt
        pipeline.train(config)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(running, "train", first_seed_only)
        study(*words)
    assert study_rows(tmp_path) == [(arm, size, [0]) for size in (8, 4) for arm in ("none", "mine")]
    assert "Report of the finished runs" in capsys.readouterr().out
    study(*words, "--dry-run")
    assert "4 of 8 runs are left: about 1 min" in capsys.readouterr().out
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/model.safetensors")}
    study(*words)
    assert study_rows(tmp_path) == [
        (arm, size, [0, 1]) for size in (8, 4) for arm in ("none", "mine")
    ]
    assert len(before) == 4 and all(path.stat().st_mtime_ns == before[path] for path in before)
    assert (tmp_path / "toy-compare-files" / "score-by-size.pdf").exists()
    content = json.loads((tmp_path / "toy-compare-files" / "study.json").read_text())
    assert content["settings"].keys() == {"attention", "score", "readout", "samples"}
    assert {row["beam"] for row in content["cells"]} == {5}  # the largest size's recipe


def test_it_aims_at_the_folders_that_training_makes(toy):
    arms = compare.read_arms(compare.KINDS, ["--data", str(toy)])
    assert [str(job.run.folder) for job in jobs.plan(arms, [0], [33], Path("runs"))] == [
        f"runs/toy-{arm}" for arm in ("soft", "hard", "none", "random")
    ]


@pytest.mark.parametrize(
    "words",
    [
        ["--arm", "nameless"],
        ["--arm", "same=soft"],
        ["--sizes", "999"],
        ["--arms", "firm"],
        ["--seeds", str(10**30)],
    ],
)
def test_mistakes_come_before_any_training(study, tmp_path, words):
    with pytest.raises(CaptioningError):
        study(*words)
    assert not snapshot(tmp_path)


def test_an_arm_is_any_set_of_flags(weights, tiny, tmp_path, caplog):
    other = shutil.copy(weights, tmp_path / "other.safetensors")
    texts = [
        "soft",
        "hard --lr=0.1 --decoder xu",
        "few words=--train-images 5",
        f"mine=soft --encoder-weights {other}",
        "none --focus 0.1",
    ]
    arms = compare.read_arms(texts, [*flags(tiny), "--estimator", "paper"])
    planned = {job.arm: job for job in jobs.plan(arms, [0], [], tmp_path)}
    assert list(planned) == ["soft", "hard-xu-lr0.1", "few words", "mine", "none"]
    assert len({job.run.folder for job in planned.values()}) == 5
    assert planned["few words"].config.train_images == 5
    assert caplog.messages == ["--focus does nothing here: it is for soft attention."]


SHARP = """
from captioning.extend import Pick, Readout


class Sharp(Readout):
    def __init__(self, power=1, note=""):
        self.power = power

    def __call__(self, log_alpha, position):
        return Pick.mixture((self.power * log_alpha).softmax(-1))
"""


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    (file := tmp_path / "code" / "sharp.py").parent.mkdir()
    file.write_text(SHARP)
    monkeypatch.syspath_prepend(file.parent)
    yield file
    sys.modules.pop("sharp", None)


def test_plug_ins_keep_their_arguments_in_arms(plug_in, tiny, tmp_path):
    written = {  # each arm, and the plug-in that it means
        "named=soft --readout 'sharp:Sharp(power=0.3)'": "sharp:Sharp(power=0.3)",
        "soft --readout 'sharp:Sharp(power=1)'": "sharp:Sharp(power=1)",
        "soft --readout=sharp:Sharp(power=-1)": "sharp:Sharp(power=-1)",
        """--readout 'sharp:Sharp(power=2, note="a, b=")'""": "sharp:Sharp(note='a, b=', power=2)",
        """soft --readout "sharp:Sharp(note='a b')" --lr 0.1""": "sharp:Sharp(note='a b')",
        "soft --readout sharp:Sharp(note='a-b') --lr 0.1": "sharp:Sharp(note='a-b')",
        "soft --readout sharp:Sharp(note=(1, ':) -('), power=3)": (
            "sharp:Sharp(note=(1, ':) -('), power=3)"
        ),
    }
    planned = jobs.plan(compare.read_arms(written, flags(tiny)), [0], [], tmp_path)
    assert [job.config.readout for job in planned] == list(written.values())
    assert [job.config.arm for job in planned] == [job.arm for job in planned]
    assert planned[0].arm == "named"
    assert len({job.run.folder for job in planned}) == len(written)
    assert len(set(short_labels(job.arm for job in planned).values())) == len(written)


TERM = f"from captioning.extend import LossTerm\n{inspect.getsource(Peaked)}"


def test_an_arm_is_trained_again_after_its_loss_term_is_edited(study, plug_in, tmp_path, capsys):
    def runs_of_the_arm():
        folders = [file.parent for file in tmp_path.glob("*/config.json")]
        return {folder for folder in folders if Run(folder).provenance()["arm"] == "peaked"}

    plug_in.write_text(TERM)
    arm = "peaked=soft --loss 'sharp:Peaked(weight=0.3)'"
    words = ["--train-images=4", "--jobs=1", "--arms", "soft", arm]
    study(*words)
    (first,) = runs_of_the_arm()
    study(*words, "--dry-run")
    assert "0 of 2 runs are left" in capsys.readouterr().out

    plug_in.write_text(TERM.replace("(1 - ", "(2 - 2 * "))
    study(*words, "--dry-run")
    assert "1 of 2 runs are left" in capsys.readouterr().out
    study(*words)
    (second,) = runs_of_the_arm() - {first}
    reported = {result.arm: result.run.folder for result in read_results([tmp_path], {})}
    assert reported.keys() == {"soft", "peaked"} and reported["peaked"] == second


def test_runs_of_two_versions_of_a_plug_in_are_not_pooled(runs, tmp_path):
    folders = [altered(runs / "soft", tmp_path / str(seed), seed=seed) for seed in range(3)]
    for folder, source_hash in zip(folders, ["before", "before", "after"], strict=True):
        record = json.loads((folder / "config.json").read_text())
        record["provenance"]["plugins"] = {"mine": source_hash}
        (folder / "config.json").write_text(json.dumps(record))
    study = pool_runs(read_results(folders, {}))
    assert sorted(row["seeds"] for row in study["cells"]) == [[0, 1], [2]]


@pytest.mark.slow
def test_runs_side_by_side_end_as_runs_in_turn_do(study, runs, tmp_path, capfd):
    study("--epochs=2", "--arms", "soft", "hard", "--jobs", "2")
    out, err = capfd.readouterr()
    assert "[hard, seed 0] Epoch 2/2" in err and "Report:" in out, err
    for kind in ("soft", "hard"):
        (model,) = tmp_path.glob(f"toy-{kind}-*/model.safetensors")
        assert model.read_bytes() == (runs / kind / "model.safetensors").read_bytes()


def test_a_row_of_metrics_that_is_cut_short_is_left_out(runs, tmp_path, cli):
    run = Run(shutil.copytree(runs / "soft", tmp_path / "run"))
    whole, rows = run.metrics_file.read_bytes(), run.metrics()
    run.metrics_file.write_bytes(whole[: len(b"\n".join(whole.splitlines()[:-1])) - 9])
    reported = cli("report", run.folder, out=tmp_path / "report.html")
    assert reported.code == 0 and "is cut short" in reported.err
    run.summary_file.unlink()
    resumed = cli("resume", run.folder)
    assert resumed.code == 0 and "is cut short" in resumed.err
    assert run.metrics() == [*rows[:-2], rows[-1]]


def test_report_takes_the_folder_of_a_comparison_and_keeps_its_names(study, runs, cli, tmp_path):
    def reported(folder):
        outcome = cli("report", folder, out=tmp_path / "again" / "r.html")
        assert outcome.code == 0, outcome.err
        content = json.loads((tmp_path / "again" / "r-files" / "study.json").read_text())
        return [row["arm"] for row in content["cells"]]

    study("--train-images=4", "--split=val", "--arms", "z=soft", "first name=none")
    assert "val_images" in (tmp_path / "toy-compare-files" / "study.json").read_text()
    shutil.copytree(runs / "hard", tmp_path / "stray")
    assert reported(tmp_path) == ["z", "first name"]
    study("--train-images=4", "--arms", "renamed=none")  # which reuses the finished run
    assert reported(tmp_path) == reported(tmp_path / "toy-compare-files") == ["z", "renamed"]

    shutil.copytree(tmp_path / "toy-compare-files", tmp_path / "other-compare-files")
    assert str(tmp_path / "other-compare-files") in cli("report", tmp_path).err
    assert [arm.split("-")[0] for arm in sorted(reported(runs))] == ["hard", "soft"]

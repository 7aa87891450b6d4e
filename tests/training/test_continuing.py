"""Training a run further with `resume --epochs`, and repeating one with `--config`."""

import json
import os
import shutil
import signal

import pytest
import torch

import captioning
from captioning import Config
from captioning.cli.train import config_from
from captioning.runs.folder import Run
from captioning.runs.formats import read_tensors
from captioning.training import final_evaluation, loop, planning, preparation
from tests.support import rows, snapshot
from tests.training.test_interruptions import Crash


@pytest.fixture(autouse=True)
def no_overlays(monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)


@pytest.fixture
def quick(tiny):
    """Two steps an epoch."""
    return tiny | {"train_images": 8, "schedule": "linear"}


def weights(run, name="last.safetensors"):
    return read_tensors(run / name, "model" if "model" in name else "checkpoint")[0]


def assert_same_weights(first, second):
    for name in ("last.safetensors", "model.safetensors"):
        torch.testing.assert_close(weights(first, name), weights(second, name), rtol=0, atol=0)


def column(run, key):
    return [row[key] for row in rows(run) if key in row]


def test_a_finished_run_trains_on_and_keeps_its_results(cli, runs, tmp_path):
    run = shutil.copytree(runs / "hard", tmp_path / "run")
    assert "--epochs N" in cli("resume", run).err
    outcome = cli("resume", run, epochs=4)
    assert outcome.code == 0 and "at step 18 of 36" in outcome.err
    assert Run(run).summary()["epochs"] == 4 and len(column(run, "test_cider")) == 2
    assert rows(run)[: len(rows(runs / "hard"))] == rows(runs / "hard")
    assert Run(run).summary()["val_cider"] >= Run(runs / "hard").summary()["val_cider"]
    for file, content in snapshot(runs / "hard").items():
        if file.name != "last.safetensors":
            copy = run / "earlier" / "epochs-2" / file.relative_to(runs / "hard")
            assert copy.read_bytes() == content
    assert cli("report", run, run / "earlier" / "epochs-2", out=tmp_path / "report.html").code == 0
    assert "already finished" in cli("resume", run, epochs=4).err


def test_the_rate_is_the_longer_runs_and_annealing_does_not_start_again(quick, tmp_path):
    captioning.train(Config("hard", **quick, out=tmp_path / "extended"))
    captioning.resume(tmp_path / "extended", epochs=8)
    captioning.train(Config("hard", **quick | {"epochs": 8}, patience=9, out=tmp_path / "long"))
    extended, long = (column(tmp_path / name, "lr") for name in ("extended", "long"))
    assert extended[2:] == long[2 : len(extended)] and extended[1] < long[1] and len(extended) > 5
    assert not any(column(tmp_path / "extended", "soft_share")[1:])


def test_at_a_constant_rate_it_equals_an_unbroken_run(quick, tmp_path):
    line = quick | {"schedule": "constant", "optimizer": "muon"}
    captioning.train(Config(**line | {"epochs": 1}, out=tmp_path / "extended"))
    captioning.resume(tmp_path / "extended", epochs=3)
    captioning.train(Config(**line | {"epochs": 3}, out=tmp_path / "unbroken"))
    assert_same_weights(tmp_path / "extended", tmp_path / "unbroken")


def test_a_run_that_stopped_early_gets_its_patience_back(quick, tmp_path, monkeypatch):
    ciders = iter(range(90, 0, -10))  # each epoch is worse than the last
    monkeypatch.setattr(preparation, "summarise", lambda _: {"cider": next(ciders), "bleu4": 0})
    first = captioning.train(Config(**quick | {"epochs": 20}, patience=2, out=tmp_path))
    second = captioning.resume(tmp_path, epochs=10)
    assert (first["epochs"], second["epochs"]) == (3, 5) and first["model"] == second["model"]


def test_mistakes_change_nothing_and_name_the_command(cli, runs, tiny, tmp_path):
    run = shutil.copytree(runs / "soft", tmp_path / "run")
    before = snapshot(run)
    longer = cli("train", "soft", **tiny | {"epochs": 5}, out=run)
    assert longer.code == 1 and f"captioning resume {run} --epochs 5" in longer.err
    assert "already trained 2 epochs" in cli("resume", run, epochs=1).err
    assert snapshot(run) == before
    (run / "last.safetensors").unlink()
    assert "--init" in cli("resume", run, epochs=5).err and Run(run).finished


@pytest.mark.slow
def test_a_crash_at_any_write_of_an_extension_loses_nothing(quick, tmp_path, monkeypatch):
    captioning.train(Config("hard", **quick | {"epochs": 1}, out=tmp_path / "short"))
    results, written, fatal = (tmp_path / "short" / "summary.json").read_bytes(), [], None

    def counted(source, target, replace=os.replace):
        if str(target).startswith(str(tmp_path)):
            if len(written) == fatal:
                raise Crash
            written.append(target)
        replace(source, target)

    def extend(name):
        written.clear()
        captioning.resume(tmp_path / name, epochs=2)

    monkeypatch.setattr(os, "replace", counted)
    extend(shutil.copytree(tmp_path / "short", tmp_path / "unbroken").name)
    writes = len(written)
    assert writes > 12
    for number in range(writes):
        run, fatal = shutil.copytree(tmp_path / "short", tmp_path / str(number)), number
        with pytest.raises(Crash):
            extend(run.name)
        fatal = None
        extend(run.name)
        assert_same_weights(run, tmp_path / "unbroken")
        assert rows(run) == rows(tmp_path / "unbroken")
        assert (run / "earlier" / "epochs-1" / "summary.json").read_bytes() == results


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_config_gives_the_same_weights(cli, runs, tmp_path, kind):
    outcome = cli("train", config=runs / kind / "config.json", out=tmp_path)
    assert outcome.code == 0 and "Warning" not in outcome.err
    assert_same_weights(tmp_path, runs / kind)
    assert Run(tmp_path).provenance()["arm"] == Run(runs / kind).provenance()["arm"]


def test_config_repeats_a_run_that_was_extended_in_mid_epoch(cli, quick, tmp_path, monkeypatch):
    def stopping(settings, step, steps, rate=loop.learning_rate):
        if step == 4:
            signal.raise_signal(signal.SIGINT)
        return rate(settings, step, steps)

    quick["train_images"] = 16
    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", stopping)
        assert cli("train", "hard", **quick, out=tmp_path / "run").code == 130
    for epochs in (3, 5):
        assert cli("resume", tmp_path / "run", epochs=epochs).code == 0
    assert Run(tmp_path / "run").settings().extended_at == (6, 12)
    assert cli("train", config=tmp_path / "run", out=tmp_path / "again").code == 0
    assert_same_weights(tmp_path / "again", tmp_path / "run")
    same_line = cli("train", "hard", **quick | {"epochs": 5}, out=tmp_path / "run")
    assert "already finished" in same_line.err


def test_config_repeats_fine_tuning_though_the_starting_model_is_gone(cli, runs, toy, tmp_path):
    parent = shutil.copytree(runs / "soft", tmp_path / "parent")
    line = {"data": toy, "epochs": 1, "train_images": 8, "wandb": "off"}
    assert cli("train", "soft", **line, init=parent, out=tmp_path / "run").code == 0
    shutil.rmtree(parent)
    assert cli("train", config=tmp_path / "run", out=tmp_path / "again").code == 0
    assert_same_weights(tmp_path / "again", tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "flags", "changed"),
    [
        ("soft", "--lr 0.5 --seed 3", {"lr": 0.5, "seed": 3}),
        ("soft", "hard", {"attention": "hard", "readout": "argmax", "samples": 16}),
        ("hard", "soft", {"attention": "soft", "readout": "expected", "samples": 1}),
        (
            "hard",
            "--decoder xu",
            {"decoder": "xu", "estimator": "leave-one-out", "samples": 2, "discount": 0.5},
        ),
    ],
)
def test_flags_go_on_top_and_a_new_part_brings_its_defaults(runs, kind, flags, changed):
    config = planning.normalised(config_from([*flags.split(), "--config", str(runs / kind)]))
    differences = planning.resolve(config).differences(Run(runs / kind).settings())
    assert {name: new for name, (new, _) in differences.items()} == changed


def test_config_gives_neither_a_folder_nor_consent_to_upload(runs, tmp_path):
    record = json.loads((runs / "soft" / "config.json").read_text())
    record["config"]["wandb_images"] = True
    (tmp_path / "theirs.json").write_text(json.dumps(record))
    config = planning.normalised(Config(config=tmp_path / "theirs.json"))
    assert planning.resolve(config).out is None and not planning.resolve(config).wandb_images
    assert planning.default_folder(config).name.endswith("-repeat")


def test_a_file_that_is_no_config_is_named(cli, runs, tmp_path):
    for name in ("summary.json", "missing.json", "eval"):
        outcome = cli("train", config=runs / "soft" / name, out=tmp_path / "run")
        assert outcome.code == 1 and name in outcome.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"lr": 0.02', '"lr": null', "has null for lr"), ('"lr":', '"rate":', "lack 'lr'")],
)
def test_a_slip_in_an_edited_config_is_named(cli, runs, tmp_path, old, new, cause):
    text = (runs / "soft" / "config.json").read_text()
    (tmp_path / "edited.json").write_text(text.replace(old, new))
    outcome = cli("train", config=tmp_path / "edited.json", out=tmp_path / "run")
    assert outcome.code == 1 and "edited.json" in outcome.err and cause in outcome.err

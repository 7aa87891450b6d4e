"""What a release wrote must open in every later one. write_released.py made the runs."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch

import captioning
from captioning.runs import formats, migrations, models
from captioning.runs.folder import Run
from captioning.training import final_evaluation
from tests.runs.write_released import HERE, PLACE, write_weights
from tests.support import rows, snapshot

RUNS = sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.glob("*/*/gave.json"))
STOPPED = [name for name in RUNS if "stopped" in name]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A copy of the runs, which says where its data and the encoder's weights are."""
    root = shutil.copytree(HERE, tmp_path_factory.mktemp("old") / "released")
    write_weights(root / "resnet18.safetensors")

    def moved(text):
        return text.replace(str(PLACE), root.as_posix())

    for file in root.rglob("*.json"):
        file.write_text(moved(file.read_text("utf-8")), "utf-8")
    for file in root.glob("*/*/model.safetensors"):
        with safetensors.safe_open(file, "pt") as content:
            header = {key: moved(text) for key, text in content.metadata().items()}
        safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()), file, header)
    return root


@pytest.fixture(autouse=True)
def no_overlays(monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)


def gave(run):
    return json.loads((run / "gave.json").read_text())


def test_every_released_format_has_runs():
    assert {int(name[0]) for name in STOPPED} >= set(range(1, migrations.FORMAT_VERSION))


@pytest.mark.parametrize("name", [name for name in RUNS if "early" not in name])
def test_a_model_gives_the_same_captions_and_maps(old, name):
    result, then = captioning.load(old / name).caption(old / "data" / "15.png"), gave(old / name)
    assert (result.text, result.log_prob) == (
        then["caption"],
        pytest.approx(then["log_prob"], 1e-4),
    )
    np.testing.assert_allclose(result.attention, then["attention"], atol=1e-4)
    np.testing.assert_allclose(result.distribution, then["distribution"], atol=1e-4)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_finishes_with_its_own_words(old, name, tmp_path):
    captioning.resume(run := shutil.copytree(old / name, tmp_path / "run"))
    assert Run(run).finished and captioning.load(run).vocabulary.words == gave(run)["words"]
    if name.endswith("soft-stopped"):  # it has no dropout, and so draws nothing
        losses = [row["loss"] for row in rows(run) if "loss" in row]
        close = 2e-2 if name[0] == "1" else 2e-3  # format 1 also decayed its biases and norms
        assert losses == pytest.approx(gave(run)["losses"], rel=close)


@pytest.mark.parametrize("name", ["2/tuned-stopped", "2/tuned-early-stopped"])
def test_a_run_finishes_though_its_starting_model_was_replaced(old, name, tmp_path, monkeypatch):
    run = Run(shutil.copytree(old / name, tmp_path / "run"))
    then = models.read_model(run.settings().init)[2]["words"]
    monkeypatch.setattr(migrations, "_demo_words", lambda: then)
    run.amend({"init": "demo-soft"})
    assert "start" not in captioning.resume(run.folder)
    assert captioning.load(run.folder).vocabulary.words == gave(run.folder)["words"]


@pytest.mark.parametrize("version", range(1, migrations.FORMAT_VERSION))
def test_a_finished_run_is_scored_exported_and_tuned_and_is_left_alone(old, version, cli, tmp_path):
    before = snapshot(run := old / str(version) / "hard")
    scores = captioning.evaluate(run, out=tmp_path / "scores")
    assert scores["cider"] == pytest.approx(Run(run).summary()["test"]["cider"])
    assert cli("export", run, tmp_path / "shared").code == 0
    assert f"CIDEr {scores['cider']:.1f}" in (tmp_path / "shared" / "README.md").read_text()
    data = {"data": old / "data" / "captions.csv", "keep_copies": True, "wandb": "off"}
    captioning.train(captioning.Config("hard", **data, epochs=1, init=run, out=tmp_path / "tuned"))
    assert Run(tmp_path / "tuned").settings().decoder == ("xu" if version == 1 else "votes")
    assert snapshot(run) == before


def test_runs_of_all_formats_share_a_report_and_are_not_pooled(old, tmp_path):
    runs = [old / name for name in ("1/soft", "1/hard", "2/hard", "3/hard", "5/hard")]
    study = captioning.report(runs, tmp_path / "report.html")
    assert [row["seeds"] for row in study["cells"]] == [[0]] * len(runs)


def test_an_old_command_that_meets_its_old_folder_is_told_to_resume(old, cli):
    before = snapshot(run := old / "5" / "soft-stopped")
    outcome = cli("train", "soft", data=old / "data" / "captions.csv", out=run)
    assert outcome.code == 1 and f"captioning resume {run}" in outcome.err
    assert snapshot(run) == before


def test_the_demo_models_of_format_2_keep_their_terms():
    config = json.loads((HERE / "2" / "soft" / "config.json").read_text())["config"]
    header = {"format_version": 2, "config": config, "words": migrations._demo_words()}
    migrations.upgrade(header, {}, HERE)
    assert "Flickr8k" in formats.parse_settings(header, HERE).credit

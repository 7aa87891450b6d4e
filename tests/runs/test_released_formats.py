"""What a release wrote must open in every later one. The release is taken from git, and run."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import captioning
from captioning.comparison.jobs import plan
from captioning.encoders.cache import FeatureCache
from captioning.runs.folder import Run
from captioning.training import final_evaluation
from captioning.training.defaults import Amount, resolve
from tests.support import rows, snapshot

RELEASES = {1: "cd34870", 2: "0ddd0f1", 3: "5b4105b", 4: "6c6b8f0"}
RUNS = {
    "soft": {"attention": "soft", "doubly_stochastic": 0.1, "estimator": "gumbel"},
    "hard": {"attention": "hard", "window": "local-m"},
    "paper": {"attention": "hard", "estimator": "paper", "project_cells": False, "lr": 0.003},
    "baseline": {"attention": "hard", "estimator": "soft-baseline", "score": "cosine"},
    "gumbel": {"attention": "hard", "estimator": "gumbel", "window": "local-p", "intra": True},
    "random": {"attention": "random"},
}


@pytest.fixture(
    scope="module", params=[*(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3)), 4]
)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def lines(version, tiny, tmp_path_factory):
    common = {name: value for name, value in tiny.items() if name != "precision" or version > 1}
    common["cache"] = str(tmp_path_factory.mktemp("old cache"))
    lines = {name: common | settings for name, settings in RUNS.items()}
    if version > 1:  # whose default is votes
        lines["paper"]["decoder"] = "xu"
    return lines


def run_under_release(version, script, folder, *arguments):
    here = Path(__file__).parent
    if not (here.parents[1] / ".git").exists():
        pytest.skip("needs the repository's history")
    archive = subprocess.check_output(
        ["git", "archive", RELEASES[version], "captioning"], cwd=here.parents[1]
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as content:
        content.extractall(folder / "code", filter="data")
    command = [sys.executable, shutil.copy(here / script, folder / "code"), folder, *arguments]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(folder / "code")})


@pytest.fixture(scope="module")
def old(version, lines, toy, tmp_path_factory):
    folder, photo = tmp_path_factory.mktemp(f"version {version}"), toy / "scenes" / "0040.png"
    run_under_release(version, "released.py", folder, photo, json.dumps(lines))
    return folder


@pytest.fixture(autouse=True)
def no_overlays(monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)


def assert_same_losses(run, other):
    ours, theirs = ([row for row in rows(folder) if "loss" in row] for folder in (run, other))
    assert len(theirs) == 3 and ours == [pytest.approx(row, rel=2e-4, abs=1e-5) for row in theirs]


@pytest.mark.parametrize("name", RUNS)
def test_a_model_gives_the_same_captions_and_maps(old, version, toy, name, tmp_path):
    model = captioning.load(old / name / "model.safetensors")
    result = model.caption(toy / "scenes" / "0040.png", readout="expected")
    then = np.load(old / f"{name}.npz")
    assert (result.text, result.log_prob) == (then["text"], pytest.approx(then["log_prob"], 1e-5))
    assert (result.posterior is None) == (version == 1 or name == "paper")
    np.testing.assert_allclose(result.attention, then["maps"], atol=1e-5)
    scores = captioning.evaluate(old / name, out=tmp_path)
    assert scores["cider"] == pytest.approx(Run(old / name).summary()["test"]["cider"])


@pytest.mark.parametrize("name", RUNS)
def test_the_same_seed_gives_the_same_losses_from_the_same_cache(old, lines, name, tmp_path):
    features = snapshot(Path(lines[name]["cache"], "features"))
    settings = replace(Run(old / name).settings(), out=str(tmp_path))
    Run(tmp_path).create(settings, Run(old / name).provenance())
    captioning.resume(tmp_path)
    assert_same_losses(tmp_path, old / name)
    assert snapshot(Path(lines[name]["cache"], "features")) == features


def test_a_stopped_run_goes_on_by_resume_or_by_the_same_line(old, lines, cli):
    assert "at step 13 of 18" in cli("resume", old / "paper-stopped").err
    captioning.train(captioning.Config(**lines["soft"], out=old / "soft-stopped"))
    for name in ("paper", "soft"):
        assert_same_losses(old / f"{name}-stopped", old / name)


def test_a_finished_run_is_left_alone_and_reported_on(old, version, lines, runs, tmp_path):
    before = snapshot(old / "random")
    summary = captioning.train(captioning.Config(**lines["random"], out=old / "random"))
    assert summary["test"]["images"] == 7 and snapshot(old / "random") == before
    label = "random-resnet18-image-size96{}-hidden-size16-epochs2-batch-size4-lr0.02"
    for others, decoder in (([], ""), ([runs / "soft"], "-xu" if version == 1 else "")):
        study = captioning.report([old / "random", *others], tmp_path / "report.html")
        repeats = "-no-repeat0" if others and version < 3 else ""
        assert study["cells"][0]["arm"].removesuffix("-fp32") == label.format(decoder) + repeats


def test_fine_tuning_keeps_its_decoder(old, version, tiny, tmp_path):
    captioning.train(captioning.Config("hard", **tiny, init=old / "soft", out=tmp_path))
    settings = Run(tmp_path).settings()
    assert (settings.decoder, settings.estimator) == (
        ("xu", "leave-one-out") if version == 1 else ("votes", "vimco")
    )


def test_the_same_line_finds_its_default_folder(old, version, lines, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "toy-hard-resnet18-image-size96-local-m-hidden-size16-epochs2-batch-size4-lr0.02"
    shutil.copytree(old / "hard", Path("runs", name if version == 1 else f"{name}-fp32"))
    defaults = {"estimator": "leave-one-out", "discount": 0.5} if version == 1 else {}
    settings = lines["hard"] | defaults | {"train_images": None}
    outcome = cli("train", settings.pop("attention"), **settings)
    assert "already finished" in outcome.err and "does nothing" not in outcome.err


@pytest.mark.skipif(not os.environ.get("CAPTIONING_REAL_DATA"), reason="it fetches DINOv2")
def test_a_stopped_run_from_a_replaced_demo_finishes(toy, cli, tmp_path):
    line = {"data": str(toy), "init": "demo-soft", "train_images": 8, "batch_size": 4}
    line |= {"epochs": 2, "precision": "fp32", "wandb": "off"}
    run_under_release(2, "released_demo.py", tmp_path, json.dumps(line))
    then = captioning.load(tmp_path / "code" / "captioning" / "demo" / "demo-soft.safetensors")
    assert "Flickr8k" in then.settings.credit and then.settings.no_repeat == 0
    assert "leaves out the starting model's" in cli("resume", tmp_path / "second epoch").err
    assert cli("train", "soft", **line, out=tmp_path / "first epoch").code == 0
    unbroken = captioning.load(tmp_path / "unbroken")
    for run in (tmp_path / "first epoch", tmp_path / "second epoch"):
        assert captioning.load(run).vocabulary.words == unbroken.vocabulary.words
        ours, theirs = (
            [row["loss"] for row in rows(x) if "loss" in row] for x in (run, tmp_path / "unbroken")
        )
        assert Run(run).finished and ours == pytest.approx(theirs, rel=1e-3)
    assert captioning.load(tmp_path / "second epoch").seen == unbroken.seen
    assert "starts from today's demo-soft" in cli("resume", tmp_path / "encoding").err
    assert Run(tmp_path / "encoding").finished
    assert "already finished" in cli("train", "soft", **line, out=tmp_path / "unbroken").err


@pytest.mark.parametrize("own_encoder", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_old_faithful_run_goes_on_by_the_same_line(
    own_encoder, tiny, cli, tmp_path, monkeypatch
):
    line = {name: tiny[name] for name in ("data", "precision", "wandb", "hidden_size")}
    line |= {"train_images": 4, "optimizer": "muon"}
    if own_encoder:
        line |= {name: tiny[name] for name in ("encoder", "encoder_weights")} | {"image_size": 32}
    run_under_release(4, "released_faithful.py", tmp_path, json.dumps(line))
    monkeypatch.chdir(tmp_path)
    (folder,) = Path("runs").iterdir()
    then = Run(folder).settings()
    assert (then.grid, then.embedding_size, then.cell_dropout) == (5, 8, 0.2)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(FeatureCache, "fill", stop)  # by then, the settings have been accepted
    outcome = cli("train", preset="faithful", **line)
    assert f"captioning resume {folder}" in outcome.err and list(Path("runs").iterdir()) == [folder]

    arm = captioning.Config.from_preset("faithful", **line)
    first, second = plan({"faithful": arm}, [0, 1], [], Path("runs"))
    assert (first.state, second.state) == ("to resume", "to train")
    assert resolve(second.config, Amount(4, 20)).differences(then).keys() == {"seed"}

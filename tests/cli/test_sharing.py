"""Models that leave the machine that made them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

import captioning
from captioning.runs import models
from tests.hub_server import hub
from tests.support import write_parquet


def test_a_model_file_holds_no_path(runs, toy, weights, cli, tmp_path, monkeypatch):
    file = shutil.copy(runs / "soft" / "model.safetensors", tmp_path / "mine.safetensors")
    for private in (toy.parent.name, weights.parent.name, runs.name):
        assert f"{private}/".encode() not in file.read_bytes()
    here = cli("evaluate", file, "--json").json  # this machine still knows the paths

    monkeypatch.setenv("CAPTIONING_CACHE", str(tmp_path / "another machine"))
    assert "resnet18.safetensors. Put that file beside it" in cli("evaluate", file).err
    shutil.copy(weights, tmp_path)
    assert "Give --data" in cli("evaluate", file).err
    assert cli("evaluate", file, "--json", data=toy).json == here


def test_export_and_the_hub(cli, runs, toy, weights, tmp_path):
    folder, photo = tmp_path / "upload", toy / "scenes" / "0040.png"
    assert cli("export", runs / "hard", folder).code == 0
    card = ModelCard.load(folder / "README.md")
    cider = json.loads((runs / "hard" / "summary.json").read_text())["test"]["cider"]
    assert card.data.pipeline_tag == "image-to-text" and f"CIDEr {cider:.1f}" in card.text
    assert all(str(toy.parent).encode() not in file.read_bytes() for file in folder.iterdir())
    assert "nothing was overwritten" in cli("export", runs / "soft", folder).err

    write_parquet(tmp_path / "set" / "data" / "train-00000.parquet", 6)
    script = f"""
from captioning.cli import main
flags = ["--json", "--encoder-weights", {str(weights)!r}]
assert not main(["caption", "hf://me/mine", {str(photo)!r}, *flags])
assert not main(["data", "hf://datasets/me/set", "--json"])
assert main(["caption", "hf://me/absent", {str(photo)!r}])
"""
    with hub({"me/mine": folder, "me/set": tmp_path / "set"}, tmp_path / "cache") as variables:
        options = {"capture_output": True, "text": True, "env": os.environ | variables}
        done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.returncode == 0, done.stderr
    line, data = map(json.loads, done.stdout.splitlines())
    assert line["caption"] == captioning.load(runs / "hard").caption(photo).text
    assert (data["format"], data["readable"]) == ("parquet", 6)
    assert "hf://me/absent could not be fetched" in done.stderr


@pytest.mark.parametrize("name", models.DEMOS)
def test_a_demo_model_is_small_and_knows_no_path(name):
    settings, _, header = models.read_model(name)
    assert settings.attention == name.removeprefix("demo-") and "paths" not in header
    assert models.model_file(name).stat().st_size < 10_000_000
    assert not [x for x in header["config"].values() if str(x).startswith("/")]


def test_a_run_of_the_users_own_comes_before_a_demo(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo-hard").mkdir()
    assert models.model_file("demo-hard").parent == models.DEMO_FOLDER
    shutil.copy(runs / "soft" / "model.safetensors", "demo-hard")
    assert captioning.load("demo-hard").settings.attention == "soft"

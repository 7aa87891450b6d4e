"""Models that leave the machine that made them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard

import captioning
from captioning.runs import formats, models
from tests.hub_server import hub
from tests.support import snapshot, write_parquet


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
    assert settings.attention == ("soft" if name == "demo-soft" else "hard")
    assert "paths" not in header
    assert models.model_file(name).stat().st_size < (12e6 if name == "demo-best" else 10e6)
    assert not [x for x in header["config"].values() if str(x).startswith("/")]


def test_a_run_of_the_users_own_comes_before_a_demo(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo-hard").mkdir()
    assert models.model_file("demo-hard").parent == models.DEMO_FOLDER
    shutil.copy(runs / "soft" / "model.safetensors", "demo-hard")
    assert captioning.load("demo-hard").settings.attention == "soft"


def test_a_killed_export_finishes_and_leaves_nothing_partial(cli, runs, tmp_path):
    assert cli("export", runs / "soft", tmp_path).code == 0
    whole = snapshot(tmp_path)
    (tmp_path / "README.md").rename(tmp_path / ".partial-otherhost-1-0.md")
    assert "nothing was overwritten" in cli("export", runs / "hard", tmp_path).err
    assert cli("export", runs / "soft", tmp_path).code == 0 and snapshot(tmp_path) == whole


def test_credit_stays_text(cli, runs, tmp_path):
    from markdown_it import MarkdownIt

    credit = "![x](http://a.example/x.png) **Ann** <img src=x> `a` &amp;\n# b"
    assert cli("export", runs / "soft", tmp_path, credit=credit).code == 0
    (line,) = (x for x in (tmp_path / "README.md").read_text().splitlines() if "Ann" in x)
    last = MarkdownIt().parseInline(line)[0].children[-1]
    assert (last.type, last.content) == ("text", ". " + " ".join(credit.split()))


def test_the_model_file_alone_captions(cli, runs, toy, tmp_path, monkeypatch):
    shutil.copy(runs / "hard" / "model.safetensors", tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    expected = json.loads((runs / "hard" / "eval" / "test-predictions.json").read_text())[0]
    assert (
        cli("caption", "mine", toy / "scenes" / "0039.png", "--json").json["caption"]
        == expected["caption"]
    )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_model_files_are_refused_and_run_nothing(runs, weights, tmp_path):
    good = runs / "soft" / "model.safetensors"
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-9])
    torch.save(Trap(tmp_path / "sprung"), tmp_path / "pickle")
    tensors, header = formats.read_tensors(good, "model")
    safetensors.torch.save_file(
        tensors, tmp_path / "newer", {formats.MARK: json.dumps(header | {"format_version": 99})}
    )
    formats.write_tensors(tmp_path / "other", "model", tensors, header | {"encoder": "0"})
    for path, cause in {
        tmp_path / "cut": "cut short",
        tmp_path / "pickle": "not a show-attend-tell model",
        tmp_path / "newer": "format version 99.*Upgrade",
        tmp_path / "other": "other resnet18 weights",
        weights: "not written by show-attend-tell",
        runs / "soft" / "last.safetensors": "is not a model",
    }.items():
        with pytest.raises(captioning.CaptioningError, match=f"{path.name}.*{cause}"):
            captioning.load(path)
    assert not (tmp_path / "sprung").exists()


def test_an_encoders_size_is_stated_before_it_is_downloaded(tmp_path):
    (folder := tmp_path / "encoder").mkdir()
    (folder / "model.safetensors").write_bytes(bytes(2_500_000))
    photo = models.DEMO_FOLDER / "photos" / "cat.jpg"
    with hub({"google/siglip-base-patch16-224": folder}, tmp_path / "cache") as environment:
        command = [sys.executable, "-m", "captioning", "caption", "demo-best", str(photo)]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert re.search(r"Fetching the encoder's weights, 2\.50? MB, .*is damaged", done.stderr, re.S)

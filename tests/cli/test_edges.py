"""Odd names, odd calls, and machines that are short of something."""

import errno
import io
import logging
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image, PngImagePlugin

import captioning
from captioning.cli import main
from captioning.system import console
from captioning.training import loop
from tests.support import picture, rows

ROOT = Path(__file__).parents[2]


def test_two_models_keep_their_overlays(cli, runs, toy, tmp_path):
    def drawn(kind):
        cli("caption", runs / kind, toy / "scenes" / "0001.png", "--no-gif", overlay=tmp_path)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    first, both = drawn("soft"), drawn("hard")
    assert both.keys() - first.keys() == {"0001-attention-hard.png"}
    assert first.items() < both.items() and drawn("hard") == drawn("soft") == both


def test_long_names_and_escapes(cli, runs, tmp_path):
    for name in ("猫" * 83, "a\x1b[2Jb"):
        picture(tmp_path / "in" / f"{name}.jpg")
    (tmp_path / "in" / "bad\x1b]0;x\a.jpg").write_text("")
    for form in ([], ["--csv"]):
        outcome = cli("caption", runs / "soft", tmp_path / "in", *form, overlay=tmp_path / "out")
        assert "\x1b" not in outcome.out + outcome.err and r"a\x1b[2Jb" in outcome.out
    names = {path.name for path in (tmp_path / "out").glob("*.png")}
    assert names == {"a_[2Jb-attention.png", "猫" * 40 + "-attention.png"}


def test_a_caption_with_an_escape_and_half_a_surrogate(cli, write_json):
    entries = [{"image": "a\ud83d.jpg", "caption": "a \x1b[31m dog \ud83d"}]
    outcome = cli("data", write_json("data.json", entries))
    assert outcome.code == 0 and r"a\ud83d.jpg: a \x1b[31m dog ?" in outcome.out


def test_one_path_is_not_taken_letter_by_letter(runs, tmp_path):
    model, image = captioning.load(runs / "soft"), picture(tmp_path / "a.jpg")
    picture(tmp_path / "b.jpg")
    for given, count in ((str(tmp_path), 2), (tmp_path / "a.jpg", 1), (image, 1)):
        assert [type(result) for result in model.caption_many(given)] == [
            captioning.Caption
        ] * count
    for columns in (0, -1, 1.5):
        with pytest.raises(captioning.CaptioningError, match="whole number from 1"):
            model.caption(image).overlay(columns)


def test_top_says_that_it_widens_and_prints_what_it_sorts_by(cli, runs, toy):
    line = ["caption", runs / "soft", toy / "scenes" / "0001.png"]
    outcome, listed = cli(*line, top=8), cli(*line, "--json", top=8).json["top"]
    assert "widens the beam from 3 to 8" in outcome.err and "widens" not in cli(*line, top=3).err
    printed = [float(text.split()[0]) for text in outcome.out.splitlines()[1:]]
    assert printed == [round(entry["score"], 2) for entry in listed]


def test_a_wait_is_announced_and_has_a_clock(capsys, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "captioning")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with console.waiting("Thinking"):
        assert "Thinking." in caplog.text
        assert any(time.sleep(0.1) or "00:0" in capsys.readouterr().err for _ in range(300))


def test_train_speaks_before_torch_is_imported():
    script = """
import sys
from captioning.cli import main
sys.addaudithook(lambda event, about: event == "import" and about[0] == "torch" and sys.exit())
main(["train"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.startswith("Starting PyTorch.")


def test_a_run_goes_on_after_its_data_has_moved(cli, tiny, toy, runs, tmp_path, monkeypatch):
    first, run = shutil.copytree(toy, tmp_path / "first"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "validate", lambda self: sys.exit())
        with pytest.raises(SystemExit):
            cli("train", "soft", **tiny | {"data": first}, out=run)
    second = first.rename(tmp_path / "second")
    assert "Give its new place as --data" in cli("resume", run).err

    other, before = shutil.copytree(second, tmp_path / "other"), (run / "config.json").read_text()
    picture(other / "scenes" / "0000.png")
    assert "have changed" in cli("resume", run, data=other).err
    assert (run / "config.json").read_text() == before

    (tmp_path / "photos").mkdir()
    (second / "scenes").rename(tmp_path / "photos" / "scenes")
    outcome = cli("resume", run, data=second, images=tmp_path / "photos")
    assert outcome.code == 0 and rows(run) == rows(runs / "soft")
    assert "make compare" not in outcome.out
    assert cli("evaluate", run / "model.safetensors", "--json").json["images"] == 7


def test_a_photograph_too_large_for_memory_is_passed_over(cli, runs, tmp_path, monkeypatch):
    def exhausted(image):
        raise MemoryError

    for name in ("a.png", "b.jpg"):
        picture(tmp_path / name)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", exhausted)
    first, second = cli("caption", runs / "soft", tmp_path, "--json").lines
    assert "a.png: it does not fit in memory" in first["error"] and "caption" in second


def test_a_setting_too_large_for_memory_is_named(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "backpropagate", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    outcome = cli("train", "hard", **tiny, samples=1000, out=tmp_path)
    assert outcome.code == 1 and "Memory ran out. Lower --samples 1000 or" in outcome.err


def test_a_failed_write_names_its_file(cli, runs, toy, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", full)
    outcome = cli("caption", runs / "soft", toy / "scenes" / "0001.png", overlay=tmp_path)
    assert f"{tmp_path / '0001-attention.png'}: No space left" in outcome.err
    assert not list(tmp_path.iterdir())


def test_output_on_windows(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    line = [f"软={runs / 'soft'}", str(runs / "hard"), "--out", str(tmp_path / "r.html")]
    assert main(["report", *line]) == 0
    out.seek(0)
    assert r"\u8f6f - " in out.read()
    monkeypatch.setattr(sys, "platform", "win32")
    assert [console.quoted(x) for x in (r"runs\a", r"my runs\a")] == [r"runs\a", r'"my runs\a"']


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_an_environment_of_too_old_a_python_is_made_again(tmp_path):
    def script(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def make(*settings):
        command = ["make", "-f", ROOT / "Makefile", "environment", *settings]
        clean = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "VENV", "PYTHON")}
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=clean
        ).stdout

    for name in ("old", ".venv/bin/python", ".venv/bin/pip", "mine/bin/python"):
        script(name, 'test -z "$2"')  # it runs, and fails the check of its version
    script("new", 'test "$1" = -c || echo "$@"')
    assert "PYTHON=python3.12" in make("PYTHON=./old")
    assert "-m venv --clear .venv" in make("PYTHON=./new")
    assert "Delete it, or give another VENV" in make("PYTHON=./new", "VENV=mine")

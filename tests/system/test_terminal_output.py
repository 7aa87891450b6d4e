"""What commands print: waits, escape characters and other encodings."""

import io
import logging
import subprocess
import sys
import time

import pytest

from captioning.cli import main
from captioning.system import console, files


def test_a_caption_with_an_escape_and_half_a_surrogate(cli, write_json):
    entries = [{"image": "a\ud83d.jpg", "caption": "a \x1b[31m dog \ud83d"}]
    outcome = cli("data", write_json("data.json", entries))
    assert (
        outcome.code == 0 and r"a\ud83d.jpg: a dog ?" in outcome.out and "\x1b" not in outcome.out
    )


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


def test_output_on_windows(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    line = [f"软={runs / 'soft'}", str(runs / "hard"), "--out", str(tmp_path / "r.html")]
    assert main(["report", *line]) == 0
    out.seek(0)
    assert r"\u8f6f - " in out.read()
    monkeypatch.setattr(sys, "platform", "win32")
    assert [console.quoted(x) for x in (r"runs\a", r"my runs\a")] == [r"runs\a", r'"my runs\a"']


@pytest.mark.parametrize(("size", "text"), [(75_264, "75.3 kB"), (1_766_000_000, "1.77 GB")])
def test_sizes_have_a_fitting_unit(size, text):
    assert files.format_bytes(size) == text

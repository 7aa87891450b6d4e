"""`make` replaces an environment whose Python is too old."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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
        ).stderr

    for name in ("old", ".venv/bin/python", ".venv/bin/pip", "mine/bin/python"):
        script(name, 'test -z "$2"')  # it runs, and fails the check of its version
    script("new", 'test "$1" = -c || echo "$@"')
    assert "PYTHON=python3.12" in make("PYTHON=./old")
    assert "--clear .venv" in make("PYTHON=./new")
    assert "Delete it, or give another VENV" in make("PYTHON=./new", "VENV=mine")

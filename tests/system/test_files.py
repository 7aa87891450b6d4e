"""A file is written whole or not at all, with the permissions of any other new file."""

import os
import subprocess
import sys

import pytest

from captioning.system import files

KILLED = """
import os, pathlib, sys
from captioning.system import files
with files.atomic(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    os._exit(1)
"""


def test_a_written_file_has_ordinary_permissions(tmp_path):
    (tmp_path / "plain").write_text("x")
    files.write_text(tmp_path / "ours", "x")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), files.atomic(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), (tmp_path / "a").read_text()) == (["a"], "old")


def test_kills_lose_nothing_and_their_litter_does_not_grow(tmp_path):
    (tmp_path / "a").write_text("old")
    for _ in range(2):
        subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a"])
        assert (len(os.listdir(tmp_path)), (tmp_path / "a").read_text()) == (2, "old")
    files.write_text(tmp_path / "a", "new")
    assert os.listdir(tmp_path) == ["a"]

"""Resuming a run whose data is now somewhere else."""

import shutil
import sys

import pytest

from captioning.runs.folder import Run
from captioning.training import loop
from tests.support import picture, rows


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
    assert Run(run).settings().data == str(second)  # so that later commands find it
    assert cli("evaluate", run / "model.safetensors", "--json").json["images"] == 7

import json
import subprocess
import sys
from pathlib import Path

import pytest
import wandb

from captioning.training.tracking import choose_mode
from tests.support import rows


@pytest.fixture(autouse=True)
def fresh_service():
    yield
    wandb.teardown()  # it reads the environment once


def test_an_offline_run_reads_back(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "my-project")
    monkeypatch.setenv("WANDB_ENTITY", "my-team")
    outcome = cli("train", "hard", **tiny | {"wandb": "auto"}, out=tmp_path)
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert f"wandb sync {folder}" in outcome.err

    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder]
    records = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    (run,) = (record["run"] for record in records if "run" in record)
    assert (run["project"], run["entity"]) == ("my-project", "my-team")
    assert run["config"]["update"]["estimator"] == "vimco"
    history = [record["history"]["item"] for record in records if "history" in record]
    for row in rows(tmp_path):
        assert any(row.items() <= logged.items() for logged in history), row
    assert {
        "loss",
        "entropy",
        "baseline",
        "advantage_std",
        "val_cider",
        "val_cells_read",
        "val_one_cell",
        "test_swap",
        "test_cider",
    } <= set().union(*history)
    assert len([logged for logged in history if "overlays.filenames" in logged]) == 2
    assert list(folder.glob("files/media/images/overlays*.jpg"))


def test_a_sweep_run_takes_the_agents_id(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "agent123")
    assert cli("train", "soft", **tiny | {"wandb": "offline", "epochs": 1}).code == 0
    assert list(tmp_path.glob("runs/*-agent123/wandb/offline-run-*-agent123"))


@pytest.mark.parametrize("broken", ["init", "Image"])
def test_a_failure_never_ends_a_run(cli, tiny, runs, tmp_path, monkeypatch, broken):
    def fail(*arguments, **options):
        raise RuntimeError("out of order")

    monkeypatch.setattr(wandb, broken, fail)
    outcome = cli("train", "soft", **tiny | {"wandb": "offline"}, out=tmp_path)
    assert outcome.code == 0 and outcome.err.count("W&B failed (out of order)") == 1
    assert rows(tmp_path) == rows(runs / "soft")


def test_the_mode_follows_the_key(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert choose_mode("auto") == choose_mode("online") == "offline"
    (netrc := Path(tmp_path, ".netrc")).write_text(
        "machine api.wandb.ai login user password made-up"
    )
    netrc.chmod(0o600)
    assert (choose_mode("auto"), choose_mode("offline")) == ("online", "offline")
    netrc.unlink()
    monkeypatch.setenv("WANDB_API_KEY", "made-up")
    assert choose_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert choose_mode("auto") == "off"

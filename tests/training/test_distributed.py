"""Two real processes on loopback."""

import json
import socket
import subprocess
import sys

import pytest
import torch

import captioning
from tests.support import rows
from tests.training.ranks import gradients

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_ranks(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = tiny | {
        "estimator": "paper",
        "batch_size": 5,
        "out": str(folder / "run"),
        "cache": str(folder / "cache"),
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        script = ["-m", "tests.training.ranks", folder, json.dumps(settings)]
        subprocess.run([*torchrun, *address, *script], check=True, timeout=180)
    return folder


@pytest.mark.parametrize("rank", [0, 1])
def test_gradient_and_baseline_equal_one_process_on_the_joint_batch(two_ranks, rank):
    torch.testing.assert_close(torch.load(two_ranks / f"rank{rank}.pt"), gradients())


def test_each_image_is_encoded_once_by_one_of_the_ranks(two_ranks):
    shards = [json.loads(path.read_text()) for path in two_ranks.glob("cache/features/*/*.json")]
    assert list(map(len, shards)) == [23, 23] and len(set().union(*shards)) == 46


def test_each_image_is_scored_once_and_each_row_logged_once(two_ranks, tmp_path):
    run = two_ranks / "run"
    assert [row["step"] for row in rows(run) if "loss" in row] == [7, 10, 14]
    alone = captioning.evaluate(run, out=tmp_path)
    assert alone["images"] == 7 and alone["cider"] == rows(run)[-1]["test_cider"]
    assert (tmp_path / "test-predictions.json").read_text() == (
        run / "eval" / "test-predictions.json"
    ).read_text()


def test_the_self_critical_stage_runs_on_both(two_ranks):
    (row,) = (row for row in rows(two_ranks / "rewarded") if "reward" in row)
    assert row["step"] == 7 and 0 < row["reward"] < 1000

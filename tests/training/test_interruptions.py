"""A stopped run ends, when resumed, exactly where an unbroken one does."""

import os
import signal
import time
from pathlib import Path

import pytest

import captioning
from captioning.training import final_evaluation, loop
from tests.support import flags, launch, rows


def assert_same(run, unbroken):
    for name in ("model.safetensors", "eval/test-predictions.json"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    assert rows(run) == rows(unbroken)


class Crash(BaseException):
    """Nothing handles it, so nothing is saved on the way out."""


@pytest.mark.slow
def test_a_crash_at_any_write_loses_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 1)
    settings = tiny | {"estimator": "paper", "train_images": 8, "checkpoint_seconds": 0}
    rename, written, fatal = os.replace, [], None

    def train(name):
        written.clear()
        captioning.train(captioning.Config("hard", **settings, out=str(tmp_path / name)))

    def counted(source, target):
        if tmp_path in Path(target).parents:
            if len(written) == fatal:
                raise Crash
            written.append(target)
        return rename(source, target)

    monkeypatch.setattr(os, "replace", counted)
    train("unbroken")
    writes = len(written)
    assert writes > 12
    for number in range(writes):
        fatal = number
        with pytest.raises(Crash):
            train(str(number))
        fatal = None
        train(str(number))
        assert_same(tmp_path / str(number), tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_mid_epoch_and_names_the_way_on(
    cli, tiny, runs, tmp_path, monkeypatch, number
):
    rate = loop.learning_rate

    def signalling(config, step, steps):
        if step == 12:
            signal.raise_signal(number)
        return rate(config, step, steps)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", signalling)
        stopped = cli("train", "hard", **tiny, out=tmp_path)
    assert stopped.code == 128 + number and f"captioning resume {tmp_path}" in stopped.err
    assert "at step 14 of 18" in cli("resume", tmp_path).err
    assert_same(tmp_path, runs / "hard")


@pytest.mark.slow
def test_kill_9(cli, tiny, runs, tmp_path):
    """In a fresh process with an empty HOME, and the same line again afterwards."""
    process = launch("train", "hard", *flags(tiny), "--out", tmp_path)
    while process.poll() is None and not (tmp_path / "model.safetensors").exists():
        time.sleep(0.002)
    process.kill()
    _, err = process.communicate()
    assert process.returncode == -signal.SIGKILL, err
    assert cli("train", "hard", **tiny, out=tmp_path).code == 0
    assert_same(tmp_path, runs / "hard")

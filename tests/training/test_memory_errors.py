"""When memory runs out in training, the message says what to lower."""

import torch

from captioning.training import loop


def test_a_setting_too_large_for_memory_is_named(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "backpropagate", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    outcome = cli("train", "hard", **tiny, samples=1000, out=tmp_path)
    assert outcome.code == 1 and "Memory ran out. Lower --samples 1000 or" in outcome.err

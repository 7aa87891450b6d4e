"""`evaluate` and `faithfulness` take a model that is already in memory."""

import json

import pytest

import captioning
from tests.support import snapshot


def test_a_loaded_model_scores_as_its_file_does_and_writes_nothing(runs, tmp_path, monkeypatch):
    expected = captioning.evaluate(runs / "soft", out=tmp_path / "named")
    model = captioning.load(runs / "soft")
    monkeypatch.chdir(tmp_path)
    before = snapshot(tmp_path), snapshot(runs)
    assert captioning.evaluate(model, "test") == expected
    assert (snapshot(tmp_path), snapshot(runs)) == before

    captioning.evaluate(model, out="loaded", per_image="images.csv")
    for folder in ("named", "loaded"):
        assert json.loads((tmp_path / folder / "test-scores.json").read_text())["images"] == 7
    assert len((tmp_path / "images.csv").read_text().splitlines()) == 8
    with pytest.raises(captioning.CaptioningError, match="already loaded"):
        captioning.evaluate(model, precision="bf16")


@pytest.mark.parametrize(
    "measure", [captioning.evaluate, lambda model: captioning.faithfulness(model, limit=1)]
)
def test_a_model_in_training_is_measured_without_dropout_and_left_in_training(runs, measure):
    model = captioning.load(runs / "soft")
    expected = measure(model)
    model.decoder.train()
    assert measure(model) == expected
    assert all(layer.training for layer in model.decoder.modules())
    assert all(weights.grad is None for weights in model.decoder.parameters())

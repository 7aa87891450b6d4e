"""Captions to distrust, and fine-tuning that tells whether it helped."""

import csv
import io
import math
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

import captioning
from captioning.data import scenes
from captioning.inference.novelty import NoveltyDetector
from captioning.runs.folder import Run
from tests.support import picture


@pytest.fixture(scope="module")
def wider(tiny, runs, tmp_path_factory):
    """The soft run, fine-tuned on enough other scenes to know what is familiar."""
    folder = tmp_path_factory.mktemp("wider")
    scenes.write_scenes(folder / "data", {"train": 120, "val": 30, "test": 40})
    settings = tiny | {"data": folder / "data", "batch_size": 8, "epochs": 6}
    captioning.train(captioning.Config(**settings, init=runs / "soft", out=folder / "run"))
    return folder / "run"


def test_the_limit_passes_its_own_kind_and_stops_another():
    mixing = torch.randn(5, 64)
    ours, more = (torch.randn(n, 5) @ mixing + 0.1 * torch.randn(n, 64) for n in (1500, 3000))
    familiar = NoveltyDetector.fit(ours)
    assert 0 < (familiar.distance(more) > familiar.limit).float().mean() < 0.03
    assert (familiar.distance(0.5 * torch.randn(100, 64)) > familiar.limit).all()


def test_each_output_has_the_confidence_and_the_warning(cli, wider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(wider.parent / "data" / "scenes" / "0130.png", "scene.png")
    Image.new("RGB", (96, 96), "cyan").save("=odd, 1.png")
    photos = ["scene.png", "=odd, 1.png", "gone.png"]
    lines = cli("caption", wider, *photos, "--json").lines
    assert [line.get("unfamiliar") for line in lines] == [False, True, None]

    table = list(csv.DictReader(io.StringIO(cli("caption", wider, *photos, "--csv").out)))
    assert [row["image"] for row in table] == ["scene.png", "'=odd, 1.png", "gone.png"]
    assert [row["unfamiliar"] for row in table] == ["false", "true", ""] and table[2]["error"]
    assert float(table[0]["confidence"]) == pytest.approx(lines[0]["confidence"], abs=1e-3)

    text = cli("caption", wider, *photos[:2])
    assert text.out.splitlines()[0] == f"scene.png: {lines[0]['caption']}"
    assert text.err.count("confidence 0.") == 2 and text.err.count("is unlike those") == 1


def test_a_model_of_few_pictures_cannot_tell(runs, tmp_path):
    assert captioning.load(runs / "soft").caption(picture(tmp_path / "a.png")).unfamiliar is None


def test_confidence_is_the_mean_probability_less_any_loop(runs, toy):
    any_caption = captioning.load(runs / "soft").caption(toy / "scenes" / "0001.png")

    def caption(text):
        return replace(any_caption, words=text.split(), log_prob=7 * math.log(0.5))

    fresh, looping = caption("a dog on a red rug"), caption("a dog and a dog and")
    assert (fresh.confidence, fresh.repeats) == (pytest.approx(0.5), False)
    assert (looping.confidence, looping.repeats) == (pytest.approx(0.5 * 3 / 4), True)


def test_fine_tuning_scores_its_start_on_the_same_images(cli, runs, wider, tmp_path):
    summary = Run(wider).summary()
    start = captioning.evaluate(runs / "soft", data=wider.parent / "data", out=tmp_path)
    gain = summary["start"]["gain"]
    assert summary["start"]["test"] == start and gain["clear"]
    assert gain["mean"] == pytest.approx(summary["test"]["cider"] - start["cider"])
    assert (
        f"{gain['mean']:+.1f} ± {gain['margin']:.1f} CIDEr, so it helped"
        in cli("resume", wider).out
    )

    study = captioning.report([runs / "soft", wider], tmp_path / "report.html")
    (difference,) = study["differences"]
    assert study["test_images"] == 40 and "from-soft" in difference["first"]
    assert (difference["mean"], difference["margin"]) == pytest.approx(
        (gain["mean"], gain["margin"])
    )


def test_few_images_cannot_tell(cli, runs, tiny, tmp_path):
    outcome = cli("train", "soft", **tiny, init=runs / "soft", train_images=4, out=tmp_path)
    assert "7 test images are too few to tell" in outcome.err and "no telling" in outcome.out

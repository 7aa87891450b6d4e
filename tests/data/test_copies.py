"""Copies of a photograph never lie on both sides of a split."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import captioning
from captioning.config.settings import Source
from captioning.data import copies, scenes
from captioning.data.images import load_image
from captioning.data.screening import inspect, usable_photos
from captioning.data.sources import load_dataset
from captioning.runs.models import DEMO_FOLDER


def save_copy(original, copy, scale=0.6):
    with Image.open(original) as picture:
        copy.parent.mkdir(exist_ok=True)
        picture.resize([round(scale * side) for side in picture.size]).save(copy, quality=70)


def listing(folder, rows):
    keys = ("image", "split")
    content = [dict(zip(keys, row, strict=False), caption="a red star") for row in rows]
    (folder / "captions.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(("scale", "suffix"), [(1, "jpg"), (0.4, "jpg"), (2, "png"), (0.7, "webp")])
def test_a_copy_is_known_and_another_photograph_is_not(scale, suffix, tmp_path):
    originals = sorted(DEMO_FOLDER.glob("photos/*"))
    again = [tmp_path / f"{path.stem}.{suffix}" for path in originals]
    for pair in zip(originals, again, strict=True):
        save_copy(*pair, scale)
    groups = copies.copy_groups([copies.fingerprint(load_image(x, 64)) for x in originals + again])
    assert groups[:4] == groups[4:] and len(set(groups)) == 4


def test_one_layout_in_two_colours_is_two_pictures():
    things = ([scenes.Thing(colour, "star", 20, 20, 84)] for colour in ("red", "purple"))
    fingerprints = [copies.fingerprint(scenes.draw_scene(own, 125)) for own in things]
    assert len(set(copies.copy_groups(fingerprints))) == 2


def test_the_search_finds_what_comparing_all_pairs_finds():
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2, (300, 256), np.uint8)
    flips = rng.random(bits.shape) < rng.choice([0.02, 0.3], (300, 1))
    bits = np.concatenate([bits, bits ^ flips])
    groups = np.array(copies.copy_groups([bytes(np.packbits(row)) + bytes(12) for row in bits]))
    near = (bits[:, None] != bits).sum(-1) <= copies.MOST_BITS
    assert ((groups[:, None] == groups) == near).all() and 300 < len(set(groups)) < 600


def test_the_splits_that_we_make_keep_copies_together(toy, tmp_path):
    for n in range(30):
        for name, scale in ((f"{n}.jpg", 1), (f"again-{n}.jpg", 0.6)):
            save_copy(toy / "scenes" / f"{n:04}.png", tmp_path / name, scale)
    listing(tmp_path, [[path.name] for path in tmp_path.iterdir()])

    def parted(sizes, **options):
        source = Source(data=tmp_path, **options)
        photos = usable_photos(load_dataset(source), ["all"], source)
        assert Counter(photo.example.split for photo in photos) == sizes
        places = {(p.path.name.removeprefix("again-"), p.example.split) for p in photos}
        return len(places) - len(dict(places))

    tenths = {"train": 48, "val": 6, "test": 6}
    assert parted(tenths) == 0 < parted(tenths, keep_copies=True)
    assert parted({"train": 50, "val": 3, "test": 5}, val_images=3, test_images=5) == 0


def test_a_copy_of_a_held_out_photograph_is_not_trained_on(toy, tiny, cli, tmp_path):
    for n in (35, 40):  # of the validation and the test split
        save_copy(toy / "scenes" / f"{n:04}.png", tmp_path / "more" / f"{n}.jpg")
    more = listing(tmp_path / "more", [["35.jpg", "train"], ["40.jpg", "train"]])
    outcome = cli("train", "--more-data", more, **tiny | {"epochs": 1}, out=tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["train_images"], summary["copies_left_out"]) == (33, 2)
    assert "as copies of held-out images: 2" in outcome.out


def test_what_a_model_has_learnt_is_left_out_of_its_scores(toy, runs, cli, tmp_path):
    splits = {20: "train", 1: "val", 34: "val", 2: "test", 3: "test", 41: "test", 42: "test"}
    for n in splits:
        save_copy(toy / "scenes" / f"{n:04}.png", tmp_path / "data" / f"{n}.jpg")
    data = listing(tmp_path / "data", [[f"{n}.jpg", split] for n, split in splits.items()])
    line = {"data": data, "init": runs / "soft", "epochs": 1, "wandb": "off"}
    outcome = cli("train", **line, out=tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert "1 train, 1 val" in outcome.err and "has learnt them: 2 images" in outcome.out
    again = captioning.evaluate(runs / "soft", data=data, out=tmp_path)
    for scores in (summary["test"], summary["start"]["test"], again):
        assert (scores["images"], scores["learnt_left_out"]) == (2, 2)
    assert len(json.loads((tmp_path / "data-test-predictions.json").read_text())) == 4
    everything = captioning.evaluate(runs / "soft", data=data, out=tmp_path, keep_copies=True)
    assert everything["images"] == 4


def test_fingerprints_are_made_once(toy, tmp_path, monkeypatch):
    source = Source(data=toy, cache=tmp_path)
    first = inspect(load_dataset(source).examples, source)
    monkeypatch.delattr(copies, "fingerprint")
    assert inspect(load_dataset(source).examples, source) == first

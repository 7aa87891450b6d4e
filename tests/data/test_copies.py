"""Copies of a photograph never lie on both sides of a split."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

import captioning
from benchmarks import look_alikes
from captioning.config.settings import Source
from captioning.data import copies, fingerprints, scenes
from captioning.data.dataset import Example
from captioning.data.screening import inspect, usable_photos
from captioning.data.sources import load_dataset
from captioning.runs.folder import Run
from captioning.runs.models import DEMO_FOLDER
from tests.support import altered


def save_copy(original, copy, scale=0.6):
    with Image.open(original) as picture:
        copy.parent.mkdir(exist_ok=True)
        picture.resize([round(scale * side) for side in picture.size]).save(copy, quality=70)


def listing(folder, rows):
    keys = ("image", "split")
    content = [dict(zip(keys, row, strict=False), caption="a red star") for row in rows]
    (folder / "captions.json").write_text(json.dumps(content))
    return folder


def groups_of(paths):
    return copies.duplicate_groups(paths, [fingerprints.sketch(path) for path in paths])


def drawn(folder, draw, numbers):
    folder.mkdir(exist_ok=True)
    for n in numbers:
        draw(n).save(folder / f"{n}.jpg", quality=90)
    return [folder / f"{n}.jpg" for n in numbers]


@pytest.mark.parametrize(
    ("scale", "suffix"), [(1, "jpg"), (0.4, "jpg"), (2, "png"), (0.7, "webp"), (1, "gif")]
)
def test_a_copy_is_known_and_another_photograph_is_not(scale, suffix, tmp_path):
    originals = sorted(DEMO_FOLDER.glob("photos/*"))
    again = [tmp_path / f"{path.stem}.{suffix}" for path in originals]
    for pair in zip(originals, again, strict=True):
        save_copy(*pair, scale)
    groups = groups_of(originals + again)
    assert groups[:4] == groups[4:] and len(set(groups)) == 4


def test_one_layout_in_two_colours_is_two_pictures():
    things = ([scenes.Thing(colour, "star", 20, 20, 84)] for colour in ("red", "purple"))
    assert not copies.same_picture(*(scenes.draw_scene(own, 125) for own in things))


@pytest.mark.parametrize("draw", look_alikes.KINDS)
def test_look_alikes_stay_apart_and_their_copies_are_found(draw, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "LEAF", 16)  # so that the trees have branches
    paths = drawn(tmp_path, draw, range(24))
    for n, scale in enumerate([1, 1, 0.7, 0.7, 0.5, 0.5]):
        save_copy(paths[n], tmp_path / f"again-{n}.jpg", scale)
        paths.append(tmp_path / f"again-{n}.jpg")
    assert groups_of(paths) == [*range(24), *range(6)]


@pytest.mark.parametrize("method", [Image.Resampling.NEAREST, Image.Resampling.LANCZOS])
def test_text_that_was_resized_in_any_way_is_still_itself(method):
    first, second = map(look_alikes.invoice, (1, 2))
    small = first.resize((252, 356), method)
    assert copies.same_picture(first, small) and not copies.same_picture(second, small)


def test_small_changes_are_not_chained(tmp_path):
    def fading(n):
        frame = look_alikes.chest_film(0)
        ImageDraw.Draw(frame).rectangle((20, 20, 60, 60), (100 + 7 * n,) * 3)
        return frame

    assert all(copies.same_picture(fading(n), fading(n + 1)) for n in range(5))
    originals = groups_of(drawn(tmp_path, fading, range(6)))
    assert max(abs(n - original) for n, original in enumerate(originals)) == 1


def test_each_look_alike_is_compared_with_only_a_few_others(tmp_path, monkeypatch):
    compared = []
    monkeypatch.setattr(copies, "same_picture", lambda *pair: compared.append(1))
    groups_of(drawn(tmp_path, look_alikes.shirt, range(60)))
    assert 0 < len(compared) <= 60 * copies.CANDIDATES


def test_the_search_by_hash_finds_what_comparing_all_pairs_finds():
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2, (300, 256), np.uint8)
    flips = rng.random(bits.shape) < rng.choice([0.02, 0.3], (300, 1))
    bits = np.concatenate([bits, bits ^ flips])
    groups = np.array(
        fingerprints.groups_by_hash([bytes(np.packbits(row)) + bytes(12) for row in bits])
    )
    near = (bits[:, None] != bits).sum(-1) <= fingerprints.MOST_BITS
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
    assert "of held-out images: 2" in outcome.out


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


def test_a_warm_cache_spares_all_decoding(tmp_path, monkeypatch):
    paths = drawn(tmp_path / "data", look_alikes.shirt, range(10))
    source = Source(data=listing(tmp_path / "data", [[x.name] for x in paths]), cache=tmp_path)
    first = usable_photos(load_dataset(source), ["all"], source)
    for module in (copies, fingerprints):
        monkeypatch.delattr(module, "load_image")
    assert usable_photos(load_dataset(source), ["all"], source) == first


@pytest.mark.parametrize("keep_copies", [False, True])
def test_a_run_stops_if_much_of_a_split_is_held_out_too(keep_copies, toy, tiny, cli, tmp_path):
    rows = [[f"{n}.png", ["train", "val", "test"][n // 6]] for n in range(18)]
    for n in range(18):
        shutil.copy(toy / "scenes" / f"{n % 13:04}.png", tmp_path / f"{n}.png")
    data = {"data": listing(tmp_path, rows), "keep_copies": keep_copies}
    outcome = cli("train", **tiny | data, out=tmp_path / "run")
    assert outcome.code == 1 and "5 of the 6 train images" in outcome.err
    assert not (tmp_path / "run").exists()


def test_a_run_stops_if_one_photograph_takes_much_of_the_data_away(toy, tmp_path):
    for n in range(20):
        shutil.copy(toy / "scenes" / f"{min(n, 8):04}.png", tmp_path / f"{n}.png")
    source = Source(data=listing(tmp_path, [[f"{n}.png"] for n in range(20)]), val_images=8)
    with pytest.raises(captioning.CaptioningError, match=r"12 images of .* one photograph"):
        usable_photos(load_dataset(replace(source, whole_splits=True)), ["train"], source)


@pytest.fixture(scope="module")
def invoices(tiny, tmp_path_factory):
    """A run on 20 invoices, of which 0 to 3 are there twice."""
    data = tmp_path_factory.mktemp("invoices") / "data"
    for path in drawn(data, look_alikes.invoice, range(20))[:4]:
        shutil.copy(path, path.with_name(f"again-{path.name}"))
    listing(data, [[path.name] for path in data.iterdir()])
    settings = tiny | {"data": str(data), "epochs": 1, "out": str(data.with_name("run"))}
    return captioning.train(captioning.Config("soft", **settings))


def test_look_alikes_are_all_used_and_evaluate_agrees_with_the_run(invoices, tmp_path):
    held_out = [captioning.evaluate(invoices["run"], x, out=tmp_path) for x in ("val", "test")]
    assert invoices["train_images"] + sum(scores["images"] for scores in held_out) == 24
    kept = captioning.evaluate(invoices["run"], keep_copies=True, out=tmp_path)
    assert invoices["test"] == held_out[1] == kept
    everything = captioning.evaluate(invoices["run"], "all", keep_copies=True, out=tmp_path)
    assert everything["learnt_left_out"] == invoices["train_images"]


def test_a_run_keeps_the_splits_of_its_own_rule(invoices, cli, tmp_path):
    run = altered(invoices["run"], tmp_path / "run", copy_rule="hash")
    held_out = load_dataset(Run(run).settings()).split("val")
    assert cli("evaluate", run, split="val", out=tmp_path).code == 0
    predictions = json.loads((tmp_path / "val-predictions.json").read_text())
    assert len(predictions) == len(held_out) > 10  # the hash takes the invoices for one picture


def test_new_look_alikes_are_scored_and_resized_training_images_are_not(invoices, tmp_path):
    model = captioning.load(invoices["run"])
    training = load_dataset(model.settings).split("train")
    paths = drawn(tmp_path, look_alikes.invoice, range(100, 104))
    for example in training[-2:]:
        save_copy(example.path, tmp_path / example.name)
    names = [path.name for path in paths] + [example.name for example in training[-2:]]
    scores = captioning.evaluate(model, "all", data=listing(tmp_path, [[x] for x in names]))
    assert (scores["images"], scores["learnt_left_out"]) == (4, 2)


@pytest.mark.parametrize("summary", ["sketch", "fingerprint"])
def test_a_model_file_alone_tells_a_copy_from_a_look_alike(summary, runs, tmp_path):
    """Model files that were written under the hash rule have fingerprints and no sketches."""

    def read(paths):
        return inspect([Example(path.name, path.name, path=path) for path in paths], Source())

    kinds = [drawn(tmp_path / x.__name__, x, range(12)) for x in look_alikes.KINDS]
    save_copy(cat := DEMO_FOLDER / "photos" / "cat.jpg", tmp_path / "cat.jpg")
    training = read([cat, *(path for paths in kinds for path in paths[:9])])
    model = captioning.load(runs / "soft")
    stored = model.sketches if summary == "sketch" else model.fingerprints
    stored.update(getattr(photo, summary) for photo in training)
    model.save(tmp_path / "model.safetensors")
    new = read([tmp_path / "cat.jpg", *(path for paths in kinds for path in paths[9:])])
    assert captioning.load(tmp_path / "model.safetensors").has_learnt(new) == [True] + [False] * 12

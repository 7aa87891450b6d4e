"""Several data sets in one run, and the sizes of the splits that we make."""

import json
import shutil

import pytest

import captioning
from captioning.config.settings import Source
from captioning.data import scenes
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.evaluation.grounding import Boxes
from tests.support import picture


def collection(folder, splits, first=0):
    """Picture n is called the same in every collection, and looks like `first` + n."""
    rows = [{"image": f"{n}.jpg", "caption": "a thing", "split": s} for n, s in enumerate(splits)]
    for n in range(len(splits)):
        picture(folder / "data" / f"{n}.jpg", first + n, (8, 8))
    (folder / "captions.json").write_text(json.dumps(rows))
    return folder


def sizes(dataset):
    return [len(dataset.split(name)) for name in ("train", "val", "test")]


def test_each_set_keeps_its_splits_and_its_photographs(tmp_path):
    own = collection(tmp_path / "own", ["train", "val", "test"])
    training = collection(tmp_path / "training", ["train"] * 20, 100)
    unsplit = collection(tmp_path / "unsplit", [None] * 20, 200)
    dataset = load_dataset(Source(data=own, more_data=[training, unsplit]))
    assert sizes(dataset) == [1 + 20 + 16, 1 + 2, 1 + 2]
    assert len({e.id for e in dataset.examples}) == len({e.path for e in dataset.examples}) == 43
    alone = {e.path for e in load_dataset(Source(data=unsplit)).split("test")}
    assert alone < {e.path for e in dataset.split("test")}


@pytest.mark.parametrize("splits", [["train"], ["train", "val", "test"]])
def test_a_photograph_that_one_set_holds_out_is_not_trained_on_through_another(tmp_path, splits):
    one = collection(tmp_path / "one", ["val", "test", "train", "train"])
    two = collection(tmp_path / "two", ["train", "train", "test", "train", "train"])
    photos = usable_photos(load_dataset(Source(data=one, more_data=[two])), splits, Source())
    assert {p.path.name for p in photos if p.example.split == "train"} == {"3.jpg", "4.jpg"}


def test_a_small_set_without_photographs_is_not_hidden_by_a_large_one(tmp_path):
    large = collection(tmp_path / "large", ["train"] * 20)
    shutil.rmtree(collection(tmp_path / "small", ["train"] * 2) / "data")
    dataset = load_dataset(Source(data=large, more_data=[tmp_path / "small"]))
    with pytest.raises(captioning.CaptioningError, match=r"2 of the 2 photographs of .*small"):
        usable_photos(dataset, ["train"], Source())


def test_boxes_follow_their_own_set_when_ids_are_alike(tmp_path, toy):
    scenes.write_scenes(other := tmp_path / "other", {"train": 2, "val": 2, "test": 2})
    alone = load_dataset(Source(data=other))
    expected = Boxes(alone.instances, [e.id for e in alone.examples]).objects
    both = load_dataset(Source(data=toy, more_data=[other]))
    found = Boxes(both.instances, [e.id for e in both.examples]).objects
    assert len(found) == 46 + 6
    assert [found[e.id] for e in both.examples[46:]] == [expected[e.id] for e in alone.examples]


def test_a_run_on_two_sets_is_named_resumed_evaluated_and_shared(tmp_path, monkeypatch, cli, tiny):
    monkeypatch.chdir(tmp_path)
    collection(tmp_path / "extra", ["train"] * 4 + ["test"])
    settings = tiny | {"epochs": 1}
    assert cli("train", "--more-data", "extra", **settings).code == 0
    (run,) = (tmp_path / "runs").glob("toy+extra-soft*")
    assert str(tmp_path).encode() not in (run / "model.safetensors").read_bytes()
    monkeypatch.chdir(tmp_path / "runs")
    (run / "summary.json").unlink()
    moved = (tmp_path / "extra").rename(tmp_path / "moved")
    assert "as --more-data" in cli("resume", run).err
    summary = captioning.resume(run, more_data=[moved])
    assert (summary["train_images"], summary["test"]["images"]) == (33 + 4, 7 + 1)
    copy = shutil.copy(run / "model.safetensors", tmp_path)
    assert captioning.evaluate(run)["cider"] == summary["test"]["cider"]
    moved.rename(tmp_path / "extra")  # where the copy knows it to be
    assert captioning.evaluate(copy)["cider"] == summary["test"]["cider"]
    assert captioning.evaluate(run, data=tiny["data"])["images"] == 7


@pytest.mark.parametrize(
    ("splits", "asked", "expected"),
    [
        ([None] * 20, {"val_images": 3, "test_images": 9}, [8, 3, 9]),
        ([None] * 20, {"test_images": 9}, [9, 2, 9]),
        (["train"] * 10 + ["val"] * 10, {"test_images": 7}, [10, 3, 7]),
        (["train"] * 10 + ["val"] * 10, {"val_images": 2}, [10, 2, 5]),
        (["train"] * 10 + ["val"] * 10, {"val_images": 8}, [10, 8, 2]),
        (["train"] * 10 + ["val"] * 10, {"val_images": 2, "test_images": 3}, [10, 2, 3]),
        (["train"] * 10 + ["test"] * 10, {"val_images": 4, "test_images": 3}, [6, 4, 3]),
    ],
)
def test_the_splits_that_we_make_have_the_sizes_asked_for(tmp_path, splits, asked, expected):
    assert sizes(load_dataset(Source(data=collection(tmp_path, splits), **asked))) == expected


def test_sizes_that_cannot_be_met_are_explained(tmp_path, cli, toy):
    refused = cli("data", collection(tmp_path, [None] * 20), test_images=18)
    assert refused.code and "only 17 to spare" in refused.err
    assert cli("data", tmp_path, "--json", test_images=17).json["splits"]["train"] == 1
    assert "--test-images does nothing here" in cli("data", toy, test_images=8).err


def test_splits_that_the_data_has_shrink_to_nested_subsets(tmp_path):
    data = collection(tmp_path, ["train", "val", "test"] * 8)

    def ids(**asked):
        dataset = load_dataset(Source(data=data, **asked))
        return [{e.id for e in dataset.split(name)} for name in ("train", "val", "test")]

    small, large, whole = ids(val_images=2, test_images=3), ids(val_images=5, test_images=6), ids()
    assert list(map(len, small)) == [8, 2, 3] and small[0] == large[0] == whole[0]
    assert small[1] < large[1] < whole[1] and small[2] < large[2] < whole[2]


@pytest.mark.parametrize(
    ("splits", "expected"),
    [(["train", "val", "test"] * 8, [8, 8, 8]), (["train", "val"] * 10, [15, 2, 3])],
)
def test_a_stored_run_keeps_the_splits_that_it_had(tmp_path, splits, expected):
    data = collection(tmp_path, splits)
    source = Source(data=data, val_images=2, test_images=3, whole_splits=True)
    assert sizes(load_dataset(source)) == expected


def test_a_trial_run_trains_on_everything_and_scores_the_smaller_splits(tiny, tmp_path):
    settings = tiny | {"epochs": 1, "val_images": 2, "test_images": 3}
    summary = captioning.train(captioning.Config("soft", **settings, out=tmp_path))
    assert (summary["train_images"], summary["test"]["images"]) == (33, 3)
    assert captioning.evaluate(tmp_path, split="val")["images"] == 2
    assert captioning.evaluate(tmp_path, test_images=5)["images"] == 5

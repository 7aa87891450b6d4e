"""Of the files in a folder, the one that really holds the captions is read."""

import json

import pytest

from captioning import CaptioningError
from tests.data.test_readers import PAIRS, TRUTH, load, read, table

INDEXES = {
    "sizes": table([(name, 32) for name in TRUTH], ("file_name", "width")),
    "a known kind of text": table(
        [(n, f"all rights of {n[0]}") for n in TRUTH], ("file", "licence")
    ),
    "names": table([(n, f"Ann {n[0].upper()}.") for n in TRUTH], ("file_name", "by")),
    "classes": table([(n, "outdoor") for n in TRUTH], ("file_name", "scene")),
}
OTHER_TEXT = table([(n, f"scanned from box {n[0]} in May") for n in TRUTH], ("file_name", "origin"))


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_an_index_is_not_taken_for_captions(folder, index):
    (folder / "metadata.csv").write_text(index)
    with pytest.raises(CaptioningError, match=r"metadata\.csv: no column holds the captions"):
        load(folder)
    assert len(read(folder, caption_column=2)) == 3


@pytest.mark.parametrize("name", ["metadata.csv", "files.csv"])
@pytest.mark.parametrize(
    "index", [*INDEXES.values(), OTHER_TEXT, OTHER_TEXT.replace("origin", "comment")]
)
def test_the_table_of_captions_is_preferred(folder, name, index):
    (folder / name).write_text(index)
    (folder / "mine.csv").write_text(table(), "utf-8")
    assert read(folder) == TRUTH


@pytest.mark.parametrize("home", ["images", "text"])
def test_sidecars_are_preferred_to_an_index(folder, home):
    (folder / "metadata.csv").write_text(INDEXES["names"])
    (folder / home).mkdir(exist_ok=True)
    for name, captions in TRUTH.items():
        (folder / home / f"{name[0]}.txt").write_text("\n".join(captions), "utf-8")
    assert read(folder) == TRUTH


def test_settings_and_classes_do_not_hide_the_captions(folder):
    (folder / "metadata.csv").write_text(table(header=("file_name", "description")), "utf-8")
    (folder / "config.json").write_text(json.dumps({"model": "my best one", "size": "very big"}))
    (folder / "classes.txt").write_text("1 a dog\n2 a cat\n")
    assert read(folder) == TRUTH


def test_a_models_results_are_not_preferred_to_the_captions(folder):
    (folder / "data.csv").write_text(table(header=("Bild", "Satz")), "utf-8")
    (folder / "predictions.csv").write_text(table([(name, "a thing") for name in TRUTH]))
    with pytest.raises(CaptioningError, match="several files"):
        load(folder)


def test_an_index_beside_a_file_for_each_split(folder):
    (folder / "index.csv").write_text(OTHER_TEXT)
    (folder / "train.csv").write_text(table(PAIRS[:3]), "utf-8")
    (folder / "test.csv").write_text(table(PAIRS[3:], ("image", "description")), "utf-8")
    assert read(folder) == TRUTH

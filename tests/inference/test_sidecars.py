"""`caption --sidecars` writes text files that hide no human caption."""

import os

import pytest

from captioning.config.settings import Source
from captioning.data.sources import load_dataset
from tests.support import picture


def test_sidecars_are_read_back_as_data_and_replace_nothing(cli, runs, tmp_path):
    for seed, name in enumerate(["one.jpg", "two.jpg", "two.png", "mine.jpg"]):
        picture(tmp_path / name, seed)
    (tmp_path / "mine.txt").write_text("my own words")
    outcome = cli("caption", runs / "soft", tmp_path, "--sidecars", "--json")
    assert "3 written; 1 were already there" in outcome.err
    said = {os.path.basename(line["image"]): line["sentence"] for line in outcome.lines}
    for photo, note in (("one.jpg", "one.txt"), ("two.png", "two.png.txt")):
        assert (tmp_path / note).read_text() == said[photo] + "\n"
    assert (tmp_path / "mine.txt").read_text() == "my own words"
    assert cli("data", tmp_path, "--json").json["captions"] == 4


@pytest.mark.parametrize(
    ("photos", "captions"),
    [
        ("", "{}.caption"),
        ("", "{}.jpg.caption"),
        ("images", "captions/{}.txt"),
        ("images/train", "text/train/{}.txt"),
        ("", "captions/{}.txt"),
        ("", "captions.csv"),
        ("images", "labels.csv"),
    ],
)
def test_sidecars_never_hide_a_human_caption(photos, captions, cli, runs, tmp_path):
    root = tmp_path / "data"
    for n in range(6):
        picture(root / photos / f"p{n}.jpg", n)
    human = {f"p{n}": f"my own words about thing {n}" for n in range(5)}  # one has none
    (root / captions).parent.mkdir(parents=True, exist_ok=True)
    if captions.endswith(".csv"):
        rows = [f"{name}.jpg,{text}" for name, text in human.items()]
        (root / captions).write_text("\n".join(["image,caption", *rows]))
    else:
        for name, text in human.items():
            (root / captions.format(name)).write_text(text)

    outcome = cli("caption", runs / "soft", root / photos, "--sidecars")
    assert set(load_dataset(Source(data=root)).captions()) >= set(human.values())
    if captions.endswith(".caption"):
        assert "1 written; 5 were already there" in outcome.err
    else:
        assert outcome.code == 1 and "already has a caption in" in outcome.err
        assert not list((root / photos).glob("*.txt"))


def test_sidecars_are_written_beside_box_labels_and_our_own_table(cli, runs, tmp_path):
    picture(tmp_path / "images" / "boxed.jpg")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "boxed.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    line = ["caption", runs / "soft", tmp_path / "images"]
    (tmp_path / "mine.csv").write_text(cli(*line, "--csv").out)
    assert "1 written" in cli(*line, "--sidecars").err

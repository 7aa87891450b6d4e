"""No command writes over an input, or over what it wrote for another photograph."""

import os
import shutil

import pytest
from PIL import Image

import captioning
from captioning.system import files
from tests.support import picture, snapshot


def test_an_input_is_never_an_output(cli, runs, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / "p.png")
    (tmp_path / "link.png").symlink_to("p.png")
    (tmp_path / "data.csv").write_text("image,caption\np.png,a red star\n")
    (tmp_path / "results.csv").write_text("image,caption\np.png,a star\n")
    before, model = snapshot(tmp_path), runs / "soft"
    evaluate = ["evaluate", model, "--data", "data.csv", "--split", "all"]
    for line in (
        ["figure", model, "--photo", "p.png", "--out", "./p.png"],
        ["figure", model, "--photo", "link.png", "--out", "p.png"],
        *([*evaluate, flag, "data.csv"] for flag in ("--out", "--arrays", "--per-image")),
        [*evaluate, "--arrays", "p.png"],
        ["score", "results.csv", "--references", "data.csv", "--per-image", "results.csv"],
        ["score", "results.csv", "--references", ".//data.csv", "--per-image", "data.csv"],
    ):
        outcome = cli(*line)
        assert outcome.code == 1 and line[-1].removeprefix("./") in outcome.err
    result = captioning.load(model).caption("p.png")
    for save in (result.save_gif, result.save_figure):
        with pytest.raises(captioning.CaptioningError, match="is an input"):
            save("p.png")
    assert snapshot(tmp_path) == before


def test_overlays_of_one_stem_stay_apart_from_call_to_call(cli, runs, tmp_path):
    photos = [tmp_path / "a" / "1.jpg", tmp_path / "b" / "1.png"]
    for seed, path in enumerate([*photos, mine := tmp_path / "out" / "1-attention.png"]):
        picture(path, seed)
    own, seen = mine.read_bytes(), []
    for photo in (*photos, *photos):
        assert cli("caption", runs / "soft", photo, "--no-gif", overlay=mine.parent).code == 0
        seen.append(snapshot(mine.parent))
    assert [len(found) for found in seen] == [2, 3, 3, 3] and mine.read_bytes() == own
    assert seen[0].items() < seen[1].items() == seen[3].items()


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


def test_a_killed_export_finishes_and_leaves_nothing_partial(cli, runs, tmp_path):
    assert cli("export", runs / "soft", tmp_path).code == 0
    whole = snapshot(tmp_path)
    (tmp_path / "README.md").rename(tmp_path / ".partial-otherhost-1-0.md")
    assert "nothing was overwritten" in cli("export", runs / "hard", tmp_path).err
    assert cli("export", runs / "soft", tmp_path).code == 0 and snapshot(tmp_path) == whole


def test_a_file_that_is_still_being_written_is_spared(tmp_path):
    with files.atomic(tmp_path / "a.png") as temporary:
        Image.new("L", (1, 1)).save(temporary)
        shutil.copy(temporary, elsewhere := tmp_path / ".partial-otherhost-1-0.png")
        files.remove_partial_files(tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        os.utime(elsewhere, (0, 0))
        files.remove_partial_files(tmp_path)
    assert os.listdir(tmp_path) == ["a.png"]


@pytest.mark.parametrize(("size", "text"), [(75_264, "75.3 kB"), (1_766_000_000, "1.77 GB")])
def test_sizes_have_a_fitting_unit(size, text):
    assert files.format_bytes(size) == text


def test_credit_stays_text(cli, runs, tmp_path):
    from markdown_it import MarkdownIt

    credit = "![x](http://a.example/x.png) **Ann** <img src=x> `a` &amp;\n# b"
    assert cli("export", runs / "soft", tmp_path, credit=credit).code == 0
    (line,) = (x for x in (tmp_path / "README.md").read_text().splitlines() if "Ann" in x)
    last = MarkdownIt().parseInline(line)[0].children[-1]
    assert (last.type, last.content) == ("text", ". " + " ".join(credit.split()))

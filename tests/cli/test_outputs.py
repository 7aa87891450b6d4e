"""No command writes over an input, or over what it wrote for another photograph."""

import errno
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import captioning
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


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        *(("figure", "--out", f"a.{kind}") for kind in ("png", "svg", "pdf")),
        ("evaluate", "--per-image", "a.csv"),
        ("evaluate", "--arrays", "a.npz"),
        ("evaluate", "--out", "test-predictions.json"),
        ("evaluate", "--out", "test-words.csv"),
        ("faithfulness", "--out", "test-faithfulness.json"),
    ],
)
def test_only_our_own_output_is_replaced(command, flag, name, cli, runs, toy, tmp_path):
    file, run = tmp_path / "out" / name, shutil.copytree(runs / "soft", tmp_path / "run")
    more = {"figure": ["--photo", toy / "scenes" / "0001.png"], "faithfulness": ["--limit", 1]}
    target = file.parent if name.startswith("test-") else file
    line = [command, run, *more.get(command, []), flag, target]
    assert [cli(*line).code for _ in range(2)] == [0, 0]

    if command == "figure":
        Figure().savefig(file)
    elif name == "a.npz":
        np.savez(file, attention=np.zeros(3))
    else:
        file.write_text('[{"image_id": 1}]' if "json" in name else "image_id,caption\n1,mine\n")
    before, outcome = snapshot(file.parent), cli(*line)
    assert outcome.code == 1 and f"{file} exists" in outcome.err
    assert snapshot(file.parent) == before


def test_an_animation_replaces_only_our_own(runs, toy, tmp_path):
    result = captioning.load(runs / "soft").caption(toy / "scenes" / "0001.png")
    for _ in range(2):
        result.save_gif(tmp_path / "ours.gif")
    picture(tmp_path / "holiday.gif")
    with pytest.raises(captioning.CaptioningError, match="was not overwritten"):
        result.save_gif(tmp_path / "holiday.gif")


def test_two_models_keep_their_overlays(cli, runs, toy, tmp_path):
    def drawn(kind):
        cli("caption", runs / kind, toy / "scenes" / "0001.png", "--no-gif", overlay=tmp_path)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    first, both = drawn("soft"), drawn("hard")
    assert both.keys() - first.keys() == {"0001-attention-hard.png"}
    assert first.items() < both.items() and drawn("hard") == drawn("soft") == both


def test_long_names_and_escapes(cli, runs, tmp_path):
    for name in ("猫" * 83, "a\x1b[2Jb"):
        picture(tmp_path / "in" / f"{name}.jpg")
    (tmp_path / "in" / "bad\x1b]0;x\a.jpg").write_text("")
    for form in ([], ["--csv"]):
        outcome = cli("caption", runs / "soft", tmp_path / "in", *form, overlay=tmp_path / "out")
        assert "\x1b" not in outcome.out + outcome.err and r"a\x1b[2Jb" in outcome.out
    names = {path.name for path in (tmp_path / "out").glob("*.png")}
    assert names == {"a_[2Jb-attention.png", "猫" * 40 + "-attention.png"}


def test_a_failed_write_names_its_file(cli, runs, toy, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", full)
    outcome = cli("caption", runs / "soft", toy / "scenes" / "0001.png", overlay=tmp_path)
    assert f"{tmp_path / '0001-attention.png'}: No space left" in outcome.err
    assert not list(tmp_path.iterdir())

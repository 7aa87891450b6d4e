import numpy as np
from PIL import Image, PngImagePlugin

import captioning
from tests.support import picture


def test_a_folder_with_awkward_names_and_a_bad_file(cli, runs, tmp_path):
    names = ["a/1.jpg", "b/1.jpg", "my photos/a b #1%.jpg"]
    for seed, name in enumerate(names):
        picture(tmp_path / "in" / name, seed)
    (tmp_path / "in" / "a" / "2.jpg").write_text("not a photograph")
    outcome = cli(
        "caption",
        runs / "hard",
        tmp_path / "in",
        tmp_path / "gone.jpg",
        "--json",
        overlay=tmp_path / "out",
    )
    assert outcome.code == 1
    assert [("caption" in line, "error" in line) for line in outcome.lines] == [
        (ok, not ok) for ok in (True, False, True, True, False)
    ]
    assert outcome.lines[3]["image"] == str(tmp_path / "in" / names[2])
    assert (
        sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".gif"] * 3 + [".png"] * 3
    )


def test_an_empty_folder_is_named(cli, runs, tmp_path):
    outcome = cli("caption", runs / "soft", tmp_path)
    assert outcome.code == 1 and f"{tmp_path} holds no photographs" in outcome.err


def test_top(cli, runs, toy):
    line = cli("caption", runs / "soft", toy / "scenes" / "0001.png", "--json", top=5).json
    assert (
        line["top"][0]["caption"] == line["caption"]
        and len({c["caption"] for c in line["top"]}) == 5
    )
    assert all(entry["log_prob"] < 0 for entry in line["top"])


def test_either_map_can_be_drawn_and_is_named(cli, runs, toy, tiny, tmp_path):
    photo = toy / "scenes" / "0001.png"
    for name in ("attention", "posterior"):
        assert cli("caption", runs / "hard", photo, overlay=tmp_path, map=name).code == 0
    before, after = (Image.open(tmp_path / f"0001-{n}.png") for n in ("attention", "posterior"))
    assert before.tobytes() != after.tobytes()
    result = captioning.load(runs / "hard").caption(photo)
    assert "after the word" in result.drawing("posterior").legend
    assert result.posterior.shape == result.distribution.shape
    np.testing.assert_allclose(result.posterior.sum((1, 2)), 1, rtol=1e-5)

    assert cli("train", "soft", **tiny, decoder="xu", train_images=4, out=tmp_path / "xu").code == 0
    assert captioning.load(tmp_path / "xu").caption(photo).posterior is None
    refused = cli("caption", tmp_path / "xu", photo, overlay=tmp_path, map="posterior")
    assert refused.code == 1 and "gives no posterior over cells" in refused.err


def test_top_says_that_it_widens_and_prints_what_it_sorts_by(cli, runs, toy):
    line = ["caption", runs / "soft", toy / "scenes" / "0001.png"]
    outcome, listed = cli(*line, top=8), cli(*line, "--json", top=8).json["top"]
    assert "widens the beam from 3 to 8" in outcome.err and "widens" not in cli(*line, top=3).err
    printed = [float(text.split()[0]) for text in outcome.out.splitlines()[1:]]
    assert printed == [round(entry["score"], 2) for entry in listed]


def test_a_photograph_too_large_for_memory_is_passed_over(cli, runs, tmp_path, monkeypatch):
    def exhausted(image):
        raise MemoryError

    for name in ("a.png", "b.jpg"):
        picture(tmp_path / name)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", exhausted)
    first, second = cli("caption", runs / "soft", tmp_path, "--json").lines
    assert "a.png: it does not fit in memory" in first["error"] and "caption" in second

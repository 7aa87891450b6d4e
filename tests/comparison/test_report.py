import json
import re
import shutil

import pytest

import captioning
from captioning.comparison import findings, gallery
from captioning.comparison.results import read_results
from captioning.comparison.study import FAITHFULNESS
from captioning.runs.folder import Run
from captioning.runs.formats import write_record
from captioning.system.files import content_hash
from tests.browser import LIT, chromium, needs_chromium, visit
from tests.support import altered, picture

NASTY = '<script>window.hacked=1</script>"><img src=x> $x_1$'


@pytest.fixture(scope="module")
def page(runs, tmp_path_factory):
    """A report in which a word, a reference and an arm's name are all hostile."""
    folder = tmp_path_factory.mktemp("report")
    for kind in ("soft", "hard"):
        file = Run(shutil.copytree(runs / kind, folder / kind)).evaluations / "test-details.json"
        details = json.loads(file.read_text())
        for image in details["images"]:
            image["words"][0] = image["references"][0] = NASTY
            image["words"][1] = kind
            image["references"][1] = "half a pair, \ud83d"
        file.write_text(json.dumps(details))
    names = {str(folder / "hard"): f"={NASTY}"}
    captioning.report([folder / "soft", folder / "hard"], folder / "out.html", names=names)
    return folder / "out.html"


def test_tables_and_plots_are_written_for_papers(page):
    beside = page.with_name("out-files")
    expected = {
        "scores.csv",
        "scores.md",
        "scores.tex",
        "learning-curves.pdf",
        "learning-curves.png",
        "side-by-side.png",
    }
    assert expected < {path.name for path in beside.iterdir()}
    assert "'=<script>" in (beside / "scores.csv").read_text()
    assert "<script>window" not in page.read_text("utf-8")


@needs_chromium
def test_the_page_in_a_browser(page):
    with chromium() as browser, visit(browser, page.as_uri(), offline=True) as tab:
        card = tab.locator("article").first
        soft, hard = (card.locator(f'figure[data-hard="{n}"]') for n in (0, 1))
        words, canvas = hard.locator("[data-map]"), hard.locator(".photo canvas").first

        def read(index):
            weights = json.loads(words.nth(index).get_attribute("data-map"))
            return [[weight > 0 for weight in row] for row in weights]

        assert canvas.evaluate(LIT) == read(-1)
        soft.locator("[data-map]").first.hover()
        assert canvas.evaluate(LIT) == read(0) and "peak" in soft.inner_text()
        assert soft.locator(".photo canvas").first.evaluate(LIT) != [[True] * 3] * 3
        assert hard.locator(".current").inner_text() == NASTY
        words.first.focus()
        tab.keyboard.press("Tab")
        assert canvas.evaluate(LIT) == read(1)
        assert soft.locator(".by-position").inner_text() == "soft"
        assert "matched by position" in soft.inner_text() and "position" not in hard.inner_text()
        assert card.locator("header img").is_visible()
        assert tab.evaluate("window.hacked") is None
        assert "one seed" in tab.locator("#verdict").inner_text()


@pytest.mark.parametrize(
    ("mean", "clear", "words"),
    [
        (-5, True, "hard beats soft by 5.0 ± 2.0"),
        (1, False, "no clear difference between soft and hard"),
    ],
)
def test_the_verdict(mean, clear, words):
    pair = {"first": "soft", "second": "hard", "train_images": 9, "seeds": [3, 3], "margin": 2}
    assert words in findings.verdict({"differences": [pair | {"mean": mean, "clear": clear}]})


def test_runs_that_cannot_be_compared_are_refused(cli, runs, page, tmp_path):
    same = shutil.copytree(runs / "soft", tmp_path / "same")
    out = tmp_path / "out.html"
    assert "same settings and seed" in cli("report", runs / "soft", same, out=out).err
    assert "different images" in cli("report", runs / "soft", page.parent / "hard", out=out).err
    assert "is not a run folder" in cli("report", tmp_path, out=out).err
    assert not out.exists()


def test_the_gallery_shows_the_arms_of_the_verdict(runs, tmp_path):
    lone = altered(runs / "hard", tmp_path / "lone", 5)
    names = {str(runs / "soft"): "first", str(lone): "lone", str(runs / "hard"): "third"}
    study = captioning.report(list(names), tmp_path / "r.html", names=names)
    assert "first" in study["verdict"] and "third" in study["verdict"]
    _, drawn, _ = re.split('id="(?:gallery|images)"', (tmp_path / "r.html").read_text())
    assert "<b>third" in drawn and "<b>lone" not in drawn


def test_a_sliver_and_words_that_looked_nowhere(runs, tmp_path):
    picture(sliver := tmp_path / "sliver.png", size=(5000, 3))
    file = Run(shutil.copytree(runs / "hard", tmp_path / "a")).evaluations / "test-details.json"
    details = json.loads(file.read_text())
    for image in details["images"]:
        image["path"], image["attention"][0] = str(sliver), [[0] * 3] * 3
        image["picture_share"] = [0] + [1] * (len(image["words"]) - 1)
    file.write_text(json.dumps(details))
    captioning.report(tmp_path / "a", tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text("utf-8")
    assert 'data-share="0"' in text and "[NaN" not in text and "no longer" not in text


def test_read_outs_are_arms_and_tested_maps_have_a_section(cli, runs, tmp_path):
    run, out = shutil.copytree(runs / "hard", tmp_path / "hard"), tmp_path / "r.html"
    scores = captioning.evaluate(run, readout="expected")
    figure = {"mean": 1.234, "margin": 0.5}
    tests = {
        test: {variant: figure for t, variant in FAITHFULNESS if t == test}
        for test, _ in FAITHFULNESS
    }
    record = {"images": 7, "kinds": {"object": tests}, "model": content_hash(Run(run).model_file)}
    write_record(run / "eval" / "test-faithfulness.json", record | {"model": "an earlier epoch's"})
    write_record(run / "eval" / "test-expected-faithfulness.json", record)
    outcome = cli("report", run, "--readouts", "argmax", "expected", "sample", out=out)
    assert outcome.err.count("Scoring") == 1  # the sampled cell's alone
    own, expected, sample = json.loads((tmp_path / "r-files/study.json").read_text())["cells"]
    assert [row["readout"] for row in (own, expected, sample)] == ["argmax", "expected", "sample"]
    assert expected["scores"]["cider"]["mean"] == pytest.approx(scores["cider"])
    _, row = (tmp_path / "r-files/faithfulness.csv").read_text().splitlines()
    assert row.startswith(f"{own['arm']}-expected,") and row.endswith(",7" + ",1.23,0.50" * 6)
    assert "1.23 ± 0.50" in out.read_text("utf-8")


def test_the_gallery_has_the_true_boxes_of_tiles(runs, tmp_path):
    (result,) = read_results([altered(runs / "hard", tmp_path / "a", tiles=[0.7], grid=3)], {})
    boxes = gallery.cell_boxes(result)
    assert boxes[0, 0] == pytest.approx([0, 0, 0.7, 0.7], abs=0.02)
    assert boxes[1, 2] == pytest.approx([0.3, 0.15, 1, 0.85], abs=0.02)

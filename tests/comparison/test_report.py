import json
import re
import shutil
import statistics
from contextlib import contextmanager

import numpy as np
import pytest

import captioning
from captioning.comparison import gallery
from captioning.comparison.results import read_results
from captioning.comparison.study import FAITHFULNESS, pool_runs
from captioning.comparison.verdict import verdict
from captioning.evaluation.metrics import CIDER
from captioning.evaluation.statistics import interval
from captioning.runs.folder import Run
from captioning.runs.formats import write_record
from captioning.system.files import content_hash
from tests.browser import LIT, needs_chromium, visit
from tests.support import altered, picture

NASTY = '<script>window.hacked=1</script>"><img src=x> $x_1$'


@contextmanager
def editing(file):
    content = json.loads(file.read_text())
    yield content
    file.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def page(runs, tmp_path_factory):
    """A report with hostile words, references and names, and with odd images."""
    folder = tmp_path_factory.mktemp("report")
    picture(sliver := folder / "sliver.png", size=(5000, 3))
    for kind in ("soft", "hard"):
        run = Run(shutil.copytree(runs / kind, folder / kind))
        with editing(run.evaluations / "test-details.json") as details:
            for image in (images := details["images"]):
                image["words"][0] = image["references"][0] = NASTY
                image["words"][1] = kind
                image["references"][1] = "half a pair, \ud83d"
            images[3] |= {"name": "moved", "path": str(folder / "moved.png")}
            images[4] |= {"name": "sliver", "path": str(sliver)}
            images[4]["picture_share"] = [0] + [1] * (len(images[4]["words"]) - 1)
            images[4]["attention"][0] = [[0] * 3] * 3
            images[5]["name"], images[6]["name"] = "empty", "flat"
            if kind == "hard":  # which comes first in a card
                images[5] |= {"words": [], "attention": []}
            else:
                images[6]["attention"][:2] = [[255] * 3] * 3, [[255, 0, 0], [0] * 3, [0] * 3]
        with editing(run.summary_file) as summary:
            figures = {"words": 30, "mass": 0.25, "uniform": 0.1, "peak": 0.5, "centre": 0.2}
            summary["test"]["grounding"]["generated"] = figures | {"pairs": 1, "swap": 1.0}
    names = {str(folder / "hard"): f"={NASTY}"}
    captioning.report([folder / "soft", folder / "hard"], folder / "out.html", names=names)
    return folder / "out.html"


@pytest.fixture(scope="module")
def tab(browser, page):
    with visit(browser, page.as_uri(), offline=True) as tab:
        yield tab


def card_of(tab, name):
    return tab.locator("article", has_text=f"References of {name}").first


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
def test_the_page_in_a_browser(tab):
    card = tab.locator("article").first
    soft, hard = (card.locator(f'figure[data-hard="{n}"]') for n in (0, 1))
    words, canvas = hard.locator("[data-map]"), hard.locator(".photo canvas").first

    def read(index):
        weights = json.loads(words.nth(index).get_attribute("data-map"))
        return [[weight > 0 for weight in row] for row in weights]

    assert canvas.evaluate(LIT) == read(-1)
    opacities = canvas.evaluate(
        "x => [...x.getContext('2d').getImageData(0, 0, x.width, x.height).data]"
    )[3::4]
    assert 0 < np.median(opacities) < 255 / 3  # so the photograph shows around the cell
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
    assert "(one seed). Another seed could reverse this." in tab.inner_text("#verdict")


@needs_chromium
def test_a_grounding_figure_has_its_count_and_needs_enough(tab):
    titles = tab.locator("#table-grounding th").all_inner_texts()
    fields = tab.locator("#table-grounding tbody tr").first.locator("td").all_inner_texts()
    row = dict(zip(titles, fields, strict=True))
    assert [row[x] for x in ("words", "mass in box", "pairs", "swap test")] == [
        "30",
        "0.25",
        "1",
        "n/a",
    ]
    assert "fewer than 30 words or pairs" in tab.inner_text("#grounding")


@needs_chromium
def test_the_colour_key_describes_the_scale_that_is_drawn(tab):
    """A flat map of 3x3 has 1/9 in each cell, and the other map has all in its first cell."""
    colour = """(x, along) => [...x.getContext("2d").getImageData(
        Math.floor(along * (x.width - 1)), 2, 1, 1).data]"""
    top = int(re.search(r"the map's peak, or (\d+)%", tab.inner_text("#colour-key"))[1]) / 100
    figure = card_of(tab, "flat").locator('[data-hard="0"]')
    for word, along in enumerate([1 / 9 / top, 1]):
        figure.locator("[data-map]").nth(word).hover()
        drawn = figure.locator("canvas").first.evaluate(colour, 0)
        assert drawn == pytest.approx(tab.locator(".colour-bar").evaluate(colour, along), abs=6)


@needs_chromium
def test_a_photograph_has_its_maps_or_the_page_says_why_not(tab):
    assert "no longer where the run found it" in card_of(tab, "moved").inner_text()
    empty, other = (card_of(tab, "empty").locator(f'[data-hard="{n}"]') for n in (1, 0))
    assert "The caption is empty" in empty.inner_text() and "peak" in other.inner_text()
    (sliver := card_of(tab, "sliver")).locator("[data-map]").first.hover()
    assert "picture 0%" in sliver.inner_text() and "looked nowhere" in sliver.inner_text()
    assert "Maps are left out here" in tab.inner_text("#images")


@pytest.mark.parametrize(
    ("mean", "clear", "words"),
    [
        (-5, True, "hard beats soft by 5.0 ± 2.0"),
        (1, False, "no clear difference between soft and hard"),
    ],
)
def test_the_verdict(mean, clear, words):
    pair = {"first": "soft", "second": "hard", "train_images": 9, "seeds": [3, 3], "margin": 2}
    study = {"differences": [pair | {"mean": mean, "clear": clear}]}
    assert words in verdict(study | {"labels": {"soft": "soft", "hard": "hard"}})


def test_runs_that_cannot_be_compared_are_refused(cli, runs, page, tmp_path):
    same = shutil.copytree(runs / "soft", tmp_path / "same")
    out = tmp_path / "out.html"
    assert "same settings and seed" in cli("report", runs / "soft", same, out=out).err
    assert "different images" in cli("report", runs / "soft", page.parent / "hard", out=out).err
    assert "is not a run folder" in cli("report", same / "eval", out=out).err
    assert not out.exists()


def test_a_page_that_is_no_report_is_not_overwritten(cli, runs, tmp_path):
    (page := tmp_path / "index.html").write_text("<h1>My home page</h1>")
    assert "was not overwritten" in cli("report", runs / "soft", out=page).err
    assert page.read_text() == "<h1>My home page</h1>"


def test_every_seed_counts_and_the_images_ciders_give_the_interval(runs, tmp_path):
    rng, names, ciders = np.random.default_rng(0), {}, {}
    for arm, seeds in {"soft": [0, 1, 2], "hard": [2, 7]}.items():
        ciders[arm] = rng.gamma(2, 45, (len(seeds), 7))
        for seed, own in zip(seeds, ciders[arm], strict=True):
            run = altered(runs / arm, tmp_path / f"{arm}{seed}", seed=seed)
            names[str(run)] = arm
            with editing(run / "eval" / "test-details.json") as details:
                for image, cider in zip(details["images"], own, strict=True):
                    image["tally"][CIDER] = cider / 100
    study = pool_runs(read_results(list(names), names))
    (pair,), (soft, _) = study["differences"], study["cells"]
    assert pair["mean"] == pytest.approx(ciders["soft"].mean() - ciders["hard"].mean())
    assert pair["margin"] == pytest.approx(interval(*ciders.values()).margin)
    assert soft["scores"]["cider"] == pytest.approx(
        interval(ciders["soft"])._asdict() | {"sd": statistics.stdev(ciders["soft"].mean(1))}
    )
    assert "(3 and 2 seeds)" in verdict(study)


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
    assert row.startswith(f"{own['arm']}-expected,33,expected,") and row.endswith(
        ",7" + ",1.23,0.50" * 6
    )
    assert "1.23 ± 0.50" in out.read_text("utf-8")


def test_the_gallery_has_the_true_boxes_of_tiles(runs, tmp_path):
    (result,) = read_results([altered(runs / "hard", tmp_path / "a", tiles=[0.7], grid=3)], {})
    boxes = gallery.views([result])[0].boxes
    assert boxes[0, 0] == pytest.approx([0, 0, 0.7, 0.7], abs=0.02)
    assert boxes[1, 2] == pytest.approx([0.3, 0.15, 1, 0.85], abs=0.02)


@needs_chromium
def test_the_marginal_is_an_arm_of_hard_models_with_both_its_maps(runs, tmp_path, browser):
    arms = {kind: [shutil.copytree(runs / kind, tmp_path / kind)] for kind in ("soft", "hard")}
    study = captioning.report(arms, page := tmp_path / "r.html", readouts="marginal")
    assert [(row["arm"], row["readout"]) for row in study["cells"]] == [
        ("soft", "expected"),
        ("hard", "argmax"),
        ("hard-marginal", "marginal"),
    ]
    _, result = read_results(arms["hard"], {str(arms["hard"][0]): "x"}, {"x": ["marginal"]})
    first = result.images[gallery.sections([result])["Drawn at random"][0]]
    caption = captioning.load(runs / "hard").caption(first["path"], readout="marginal")
    with visit(browser, page.as_uri()) as tab:
        *_, before, after = tab.locator("article").first.locator("figure").all()
        assert "hard-marginal, after the word" in after.inner_text()
        for figure, maps in (before, caption.distribution), (after, caption.posterior):
            drawn = figure.locator("[data-map]").evaluate_all("x => x.map(y => y.dataset.map)")
            assert np.array([*map(json.loads, drawn)]) == pytest.approx(maps, abs=0.01)
        assert "weighted mean of the cells' own probabilities" in tab.inner_text("#arms")

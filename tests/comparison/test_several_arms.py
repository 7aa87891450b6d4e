"""A report on four arms whose scores are known: its claims, its pairs, and other browsers."""

import csv
import io
import itertools
import json
import re
import shutil

import numpy as np
import pypdf
import pytest

import captioning
from captioning.comparison import gallery
from captioning.evaluation import scoring
from captioning.evaluation.metrics import CIDER
from captioning.viz.tables import Table, latex_table
from tests.browser import LIT, needs_chromium, visit
from tests.other_browsers import browser_tab, each_browser
from tests.support import altered

# Each image's CIDEr. Mine is the best, runner-up is close behind, and the first two are far behind.
CIDERS = {
    "soft": np.array([10, 20, 30, 40, 50, 60, 70]),
    "hard": np.array([14, 18, 33, 35, 51, 66, 63]),
    "runner-up-with-a-rather-long-name": np.array([130, 90, 145, 115, 152, 159, 170]),
    "Mine": np.array([110, 123, 126, 145, 150, 166, 169]),
}
RUNNER_UP = list(CIDERS)[2]
BROKEN_WORDS = r"""() => {
    const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) {
        for (const word of walker.currentNode.data.matchAll(/\w+/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""  # noqa: E501


@pytest.fixture(scope="module")
def arms(runs, tmp_path_factory):
    root, arms = tmp_path_factory.mktemp("arms"), {}
    for n, (arm, ciders) in enumerate(CIDERS.items()):
        run = altered(runs / ("soft", "hard")[n % 2], root / str(n), lr=1 + n)
        details = json.loads((file := run / "eval" / "test-details.json").read_text())
        details["images"].sort(key=lambda image: str(image["image_id"]))
        for image, cider in zip(details["images"], ciders, strict=True):
            image["tally"][CIDER] = cider / 100
        file.write_text(json.dumps(details))
        arms[arm] = [run]
    return arms


@pytest.fixture(scope="module")
def page(arms, tmp_path_factory):
    page = tmp_path_factory.mktemp("page") / "r.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "IN_SHEET", 0)
        captioning.report(arms, page)
    return page


@pytest.fixture(scope="module")
def tab(browser, page):
    with visit(browser, page.as_uri()) as tab:
        yield tab


def exported(page, name):
    return (page.with_name("r-files") / name).read_text("utf-8")


@needs_chromium
def test_the_headline_names_the_best_arm_and_those_that_cannot_be_told_from_it(tab):
    best, close, beaten, caveat = re.split(r"(?<=\.) ", tab.inner_text("#verdict"))
    assert f"Mine has the best CIDEr: {CIDERS['Mine'].mean():.1f} ±" in best
    assert close.startswith(f"It cannot be told from {RUNNER_UP} (4.0 ±")
    assert re.fullmatch(r"It beats (soft|hard) by 101.3 ± .* and (soft|hard) by 101.3 .*", beaten)
    assert caveat == "Another seed could reverse this."


def test_the_headline_has_every_arm_beside_a_baseline_or_at_another_size(arms, runs, tmp_path):
    smaller = {"small": [altered(runs / "soft", tmp_path / "small", train_images=9)]}
    verdict = captioning.report(arms | smaller, tmp_path / "r.html", baseline="soft")["verdict"]
    assert "Mine has the best" in verdict and f"cannot be told from {RUNNER_UP}" in verdict
    assert verdict.endswith("There is no run of small at that size.")


@needs_chromium
def test_a_claim_from_one_seed_has_its_caveat_wherever_it_goes(tab, page):
    texts = [exported(page, f"differences.{suffix}") for suffix in ("csv", "md", "tex")]
    for text in (tab.inner_text("#table-differences"), *texts):
        text = text.replace("\\\\", " ")  # LaTeX's line breaks
        assert text.count("better") == text.count("better, but with one seed; another could") == 4


def test_an_exported_table_keeps_capitals_and_says_what_its_margin_is(page):
    for name in ("scores.tex", "differences.tex", "scores.md"):
        assert re.search(r"(±|\\pm\$) is a 95\\?% interval", exported(page, name))
    assert "interval" not in exported(page, "cost.tex")
    table = Table(["model", "read-out"], [["Mine", "my_plugins:TopTwo"]])
    assert r"Read-out: my\_plugins:TopTwo." in latex_table(table, ["read-out"])


@needs_chromium
@pytest.mark.parametrize("pair", [*itertools.combinations(CIDERS, 2)], ids=" and ".join)
def test_every_pair_has_its_largest_disagreements(tab, page, pair):
    gaps = CIDERS[pair[0]] - CIDERS[pair[1]]
    tab.locator("#gallery .pair").select_option(" − ".join(pair))
    cards = tab.locator("#disagreements article:visible")
    shown = cards.evaluate_all("cards => cards.map(card => Number(card.dataset.image))")
    assert abs(gaps[shown]).tolist() == sorted(abs(gaps), reverse=True)[:6]
    assert cards.locator(".current").count() == 6 * 4
    tab.click("#disagreements-first")
    column = tab.locator("#by-image td.number").all_inner_texts()
    column = [int(text.replace("−", "-")) for text in column]
    assert sorted(column) == sorted(gaps) and column == sorted(column, key=abs, reverse=True)
    rows = csv.DictReader(io.StringIO(exported(page, "images.csv")))
    assert [float(row[" - ".join(pair)]) for row in rows] == gaps.tolist()


@needs_chromium
def test_in_print_words_stay_whole_and_the_pages_are_few(browser, page):
    with visit(browser, page.as_uri(), viewport={"width": 680, "height": 900}) as tab:
        sheets = len(pypdf.PdfReader(io.BytesIO(tab.pdf(format="A4"))).pages)
        tab.emulate_media(media="print")  # at the width of A4 between its margins
        assert not tab.evaluate(BROKEN_WORDS)
        assert tab.evaluate("document.documentElement.scrollWidth") == 680
        filled = tab.evaluate("document.body.scrollHeight") / 1009  # pixels on a sheet
        assert sheets <= 12 and filled / sheets > 0.75


@each_browser
def test_maps_and_sorting_in_other_browsers(name, page, tmp_path):
    with browser_tab(name, tmp_path / "browser") as tab:
        tab.open(page.as_uri())
        assert "Mine has the best" in tab.on("#verdict", "x => x.innerText")[0]
        hard = 'article:first-child [data-hard="1"]'
        tab.point(f"{hard} [data-map]")
        tab.wait_for(f"{hard} [data-map]:first-of-type.current")
        weights = tab.on(f"{hard} [data-map]", "x => JSON.parse(x.dataset.map)")[0]
        assert tab.on(f"{hard} canvas", LIT)[0] == (np.array(weights) > 0).tolist()
        assert all(tab.on("article img", "x => x.naturalWidth"))
        tab.click("#by-image th:nth-child(5) button")
        tab.wait_for("[aria-sort=descending]")
        scores = tab.on("#by-image td:nth-child(5) b", "x => Number(x.textContent)")
        assert scores == sorted(CIDERS["Mine"], reverse=True)
        assert tab.run("() => document.documentElement.scrollWidth <= innerWidth")


def test_a_starting_model_keeps_its_meteor_whether_or_not_its_fine_tuning_had_it(
    runs, tiny, tmp_path, monkeypatch
):
    parent = shutil.copytree(runs / "soft", tmp_path / "parent")
    summary = json.loads((parent / "summary.json").read_text())
    summary["test"]["meteor"] = 99.0  # of its own test images, which need not be the child's
    (parent / "summary.json").write_text(json.dumps(summary))
    calls = []

    def count_words(captions, references):
        calls.append(captions)
        return {"meteor": float(sum(map(len, captions)))}

    monkeypatch.setattr(scoring, "meteor_score", count_words)
    found = []
    for during_training in ("1", "0"):
        monkeypatch.setenv("CAPTIONING_METEOR", during_training)
        child = tmp_path / during_training
        captioning.train(captioning.Config(**tiny | {"epochs": 1}, init=parent, out=child))
        monkeypatch.delenv("CAPTIONING_METEOR")
        for _ in range(2):
            study = captioning.report({"old": [parent], "new": [child]}, tmp_path / "r.html")
            found.append(next(row["meteor"] for row in study["cells"] if row["arm"] == "old"))
    words = json.loads((child / "eval" / "start-details.json").read_text())["images"]
    assert found == [sum(len(image["words"]) for image in words)] * 4
    assert len(calls) == 3  # for both models in the first training, and for one report
    assert "It was fine-tuned from old." in (tmp_path / "r.html").read_text("utf-8")

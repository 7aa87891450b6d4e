import json
import shutil

import pytest

import captioning
from captioning.comparison import findings
from captioning.runs.folder import Run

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


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(page):
    from playwright.sync_api import sync_playwright

    light = """canvas => {
        const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const at = (cell, side) => Math.floor((cell + 0.5) * side / 3);
        return [0, 1, 2].map(r => [0, 1, 2].map(c =>
            !pixels.data[4 * (at(r, canvas.height) * canvas.width + at(c, canvas.width)) + 3]));
    }"""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab, requests, errors = browser.new_page(offline=True), [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: message.type == "error" and errors.append(message))
        tab.on("pageerror", errors.append)
        tab.goto(page.as_uri())
        figure = tab.locator("figure[data-hard='1']").first
        words, canvas = figure.locator("[data-map]"), figure.locator("canvas")

        def read(index):
            return [
                [weight > 0 for weight in row]
                for row in json.loads(words.nth(index).get_attribute("data-map"))
            ]

        words.first.hover()
        assert canvas.evaluate(light) == read(0)
        tab.mouse.move(0, 0)
        assert canvas.evaluate(light) == [[True] * 3] * 3
        words.first.focus()
        tab.keyboard.press("Tab")
        assert canvas.evaluate(light) == read(1)
        assert words.first.inner_text() == NASTY and tab.evaluate("window.hacked") is None
        assert "one seed" in tab.locator("#verdict").inner_text()
        assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
        assert not errors
        browser.close()


@pytest.mark.parametrize(
    ("mean", "clear", "words"),
    [
        (-5, True, "hard beats soft by 5.0 ± 2.0"),
        (1, False, "no clear difference between soft and hard"),
    ],
)
def test_the_verdict(mean, clear, words):
    pair = {"first": "soft", "second": "hard", "train_images": 9, "seeds": 3, "margin": 2}
    assert words in findings.verdict({"differences": [pair | {"mean": mean, "clear": clear}]})


def test_runs_that_cannot_be_compared_are_refused(cli, runs, page, tmp_path):
    twin = shutil.copytree(runs / "soft", tmp_path / "twin")
    out = tmp_path / "out.html"
    assert "same settings and seed" in cli("report", runs / "soft", twin, out=out).err
    assert "different images" in cli("report", runs / "soft", page.parent / "hard", out=out).err
    assert "is not a run folder" in cli("report", tmp_path, out=out).err
    assert not out.exists()

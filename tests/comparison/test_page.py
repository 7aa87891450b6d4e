"""A study of several seeds, sizes and long names: on paper, in print and on a phone."""

import csv
import io
import json
import shutil
import subprocess
from urllib.parse import unquote

import pypdf
import pytest

import captioning
from captioning.comparison.labels import short_labels
from tests.browser import OVERFLOWING, brightness, needs_chromium, visit
from tests.support import altered

ARMS = {
    "soft": "soft",
    "hard-" + "-".join(f"a-long-flag{n}" for n in range(8)): "hard",
    "WIDE_AND_UNBROKEN_" * 6: "soft",
    "x": "hard",
}


@pytest.fixture(scope="module")
def names(runs, tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    runs = shutil.copytree(runs, root / "originals")
    for file in runs.glob("*/*/test-details.json"):
        details = json.loads(file.read_text())
        for n, image in enumerate(details["images"]):
            image["name"] = f"photo {12 - n}.png"  # in the order of neither the ids nor the letters
        file.write_text(json.dumps(details))
    return {
        str(altered(runs / kind, root / f"{n}-{size}-{seed}", size, seed=seed, lr=1 + n // 3)): arm
        for n, (arm, kind) in enumerate(ARMS.items())
        for size in (1000, 100_000)
        for seed in (n, 9)
    }


@pytest.fixture(scope="module")
def page(names, tmp_path_factory):
    page = tmp_path_factory.mktemp("page") / "my #1 study.html"
    captioning.report(list(names), page, names=names)
    return page


@pytest.fixture(scope="module")
def beside(page):
    return page.with_name(f"{page.stem}-files")


@pytest.fixture(scope="module")
def tab(browser, page):
    with visit(browser, page.as_uri(), viewport={"width": 1000, "height": 400}) as tab:
        yield tab


def table_rows(tab, name):
    rows = (
        row.locator("td").all_inner_texts() for row in tab.locator(f"#table-{name} tbody tr").all()
    )
    return {first: others for first, *others in rows}


def test_labels_are_short_and_distinct():
    shared = "-resnet18-hidden-size16-batch-size4"
    assert list(short_labels([f"soft{shared}", f"hard-dot{shared}"]).values()) == [
        "soft",
        "hard-dot",
    ]
    swept = short_labels(["soft-mine-Peaked-weight-0.3", "soft-mine-Peaked-weight-0.4"])
    assert list(swept.values()) == ["soft-weight-0.3", "soft-weight-0.4"]
    sized = short_labels([f"soft{shared}", f"soft{shared.replace('16', '32')}"])
    assert list(sized.values()) == ["soft-hidden-size16", "soft-hidden-size32"]
    whole = ["x" * 50 + "a", "x" * 50 + "b", "soft"]
    assert list(short_labels(whole).values()) == whole


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_files_fit_an_article(beside, tmp_path):
    parts = [rf"\input{{{shutil.copy(path, tmp_path)}}}" for path in beside.glob("*.tex")]
    parts += [
        rf"\noindent\includegraphics{{{shutil.copy(p, tmp_path)}}}" for p in beside.glob("*.pdf")
    ]
    assert len(parts) == 10
    opening = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n\n".join([opening, *parts, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_plots_have_no_type_3_font(beside):
    for name in ("learning-curves", "score-by-size"):
        (sheet,) = pypdf.PdfReader(beside / f"{name}.pdf").pages
        assert {font["/Subtype"] for font in sheet["/Resources"]["/Font"].values()} == {"/Type0"}
        assert sheet.mediabox.width < 345 * 72 / 72.27


def test_every_image_as_csv(beside):
    rows = list(csv.DictReader(io.StringIO((beside / "images.csv").read_text("utf-8"))))
    study = json.loads((beside / "study.json").read_text())
    for row in study["cells"][:4]:
        mean = sum(float(line[f"{row['arm']} CIDEr"]) for line in rows) / 7
        assert mean == pytest.approx(row["cider_by_seed"][0], abs=0.05)
    assert all(line["reference 5"] and line["soft caption"] for line in rows)


@needs_chromium
def test_links_and_explanations(tab, beside):
    links = {unquote(link.get_attribute("href")) for link in tab.locator("a").all()}
    inner = {link for link in links if link.startswith("#")}
    assert links - inner == {f"{beside.name}/{path.name}" for path in beside.iterdir()}
    sections = {f"#{x.get_attribute('id')}" for x in tab.locator("section").all()}
    assert inner == {*sections, "#the-worst-cases"} and tab.is_visible("#the-worst-cases")
    tab.keyboard.press("Tab")
    assert tab.inner_text(":focus").startswith("Skip")
    assert all(arm in tab.inner_text(part) for arm in ARMS for part in ("#scores", "#verdict"))
    assert "CIDEr measures" in tab.inner_text("main")
    assert not tab.evaluate(OVERFLOWING, ".figures td")
    lines = tab.locator("#arms li").all_inner_texts()
    assert len(lines) == 4 and all("decoder is votes" in line for line in lines)
    assert lines[0].startswith("soft. Soft attention") and "estimator" not in lines[0]
    assert "estimator vimco" in lines[3] and "likeliest cell" in lines[3]
    assert len({line.partition(". ")[2] for line in lines}) == 4
    assert "set apart by --lr 2.0" in lines[3] and "--lr" not in lines[1]
    assert "the same settings as soft" in lines[2] and "seeds 2, 9" in lines[2]
    assert "METEOR is missing" in tab.inner_text("#captions")
    for table in tab.locator("table").all():
        assert "argmax" in table.inner_text() and "expected" in table.inner_text()
    settings = table_rows(tab, "settings")
    assert settings["lr"] == ["1.0", "1.0", "1.0", "2.0"]
    assert not settings.keys() & {"seed", "train-images", "hidden-size"}
    assert "2 seeds" in (verdict := tab.inner_text("#verdict")) and "reverse" not in verdict


@needs_chromium
def test_four_models_have_their_maps_and_leave_room_for_the_references(tab):
    drawn = tab.locator("article:visible figure > .photo canvas").evaluate_all(
        "all => all.map(x => x.getContext('2d').getImageData(0, 0, x.width, x.height))"
        ".map(pixels => pixels.data.some(Boolean))"
    )
    assert drawn == [True] * 4 * tab.locator("article:visible").count() != []
    for references in ("#by-image summary", "article ul"):
        assert tab.locator(references).first.bounding_box()["height"] < 100
    assert tab.locator("#by-image details").first.bounding_box()["width"] > 600
    assert not tab.evaluate(OVERFLOWING, "td, figure")


@needs_chromium
def test_the_table_of_images(tab):
    def column(number):
        return tab.locator(f"#by-image td:nth-child({number}) b").all_inner_texts()

    widths = tab.locator("#by-image img").evaluate_all("all => all.map(x => x.naturalWidth)")
    assert len(widths) == 7 and all(widths)
    headings = tab.locator("#by-image th button")
    for backwards in (True, False):
        tab.locator(".long").evaluate("table => table.scrollTop = 100")
        headings.nth(1).click()
        scores = list(map(int, column(2)))
        assert scores == sorted(scores, reverse=backwards) and len(set(scores)) > 1
        assert tab.locator(".long").evaluate("table => table.scrollTop") == 0
    headings.first.click()
    assert column(1) == [f"photo {n}.png" for n in range(6, 13)]
    tab.click("#worst-first")
    assert column(1)[0] in tab.locator("#the-worst-cases + div header").first.inner_text()
    pairs = tab.locator("#differences td:first-child").all_inner_texts()
    assert set(tab.locator("#images .pair option").all_inner_texts()) == set(pairs)
    gaps = tab.locator("#by-image .number").all_inner_texts()
    assert "0" in gaps and not {"-0", "−0", "+0"} & set(gaps)


@needs_chromium
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_on_a_phone(browser, page, theme):
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True}
    with visit(browser, page.as_uri(), color_scheme=theme, **phone) as tab:
        assert not tab.evaluate(OVERFLOWING, "td, img, p, figure")
        assert tab.evaluate("document.documentElement.scrollWidth") == 390
        assert (brightness(tab, "backgroundColor") < brightness(tab, "color")) == (theme == "dark")
        # A plot's text has 9 points, and it is drawn at 220 dots an inch.
        sizes = tab.evaluate(
            "[...document.querySelectorAll('.plot')].map(x => x.width / x.naturalWidth)"
        )
        assert min(sizes) * 9 / 72 * 220 > 12
        card = tab.locator("article").first
        places = "words => words.map(word => [word.offsetLeft, word.offsetTop])"
        before = card.locator("[data-map]").evaluate_all(places)
        for word in card.locator("[data-map]").all()[::4]:
            word.tap()
            assert word.get_attribute("class") == "current"
            assert card.locator("[data-map]").evaluate_all(places) == before


@needs_chromium
def test_on_a_phone_one_list_sorts_the_table(browser, page):
    with visit(browser, page.as_uri(), viewport={"width": 390, "height": 664}) as tab:
        table, first = (tab.locator(x).first.bounding_box() for x in (".long", "#by-image td"))
        assert (
            first["y"] - table["y"] < 20 and tab.locator("#sorting").bounding_box()["height"] < 99
        )
        for order, backwards in (("best", True), ("worst", False)):
            tab.select_option("#order", label=f"x, {order} first")
            scores = list(map(int, tab.locator("#by-image td:nth-child(5) b").all_inner_texts()))
            assert scores == sorted(scores, reverse=backwards) and len(set(scores)) > 1


@needs_chromium
def test_in_print(browser, page, beside):
    with visit(browser, page.as_uri(), viewport={"width": 680, "height": 900}) as tab:
        printed = pypdf.PdfReader(io.BytesIO(tab.pdf(format="A4")))
        text = " ".join(" ".join(sheet.extract_text().split()) for sheet in printed.pages)
        for row in csv.DictReader(io.StringIO((beside / "scores.csv").read_text("utf-8"))):
            assert f"{row['CIDEr']} ± {row['CIDEr margin']}" in text
        tab.emulate_media(media="print")  # at the width of A4 between its margins
        assert not tab.evaluate(OVERFLOWING, ".figures td, img")
        assert tab.locator("article").first.locator("li:visible").count() == 5
        first = tab.locator(".unrolled figure").first
        assert first.locator("canvas:visible").count() == first.locator("[data-map]").count()
        assert sum(len(sheet.images) for sheet in printed.pages) > 30


def test_a_smaller_report_has_only_what_was_run(cli, runs, beside, tmp_path):
    folder = shutil.copytree(beside, tmp_path / "r-files")
    (folder / "my notes.md").write_text("mine")
    assert cli("report", runs / "soft", out=tmp_path / "r.html").code == 0
    stems = {path.stem for path in folder.iterdir()}
    assert "my notes" in stems and not stems & {"differences", "score-by-size"}
    text = (tmp_path / "r.html").read_text("utf-8")
    assert not [x for x in ("A control", "Differences", "training size", "first seed") if x in text]


def test_names_and_a_baseline(cli, names, tmp_path):
    given = [f"{name}={run}" for name, run in zip("xyz", list(names)[:12:4], strict=True)]
    outcome = cli("report", *given, baseline="y", out=tmp_path / "r.html")
    study = json.loads((tmp_path / "r-files" / "study.json").read_text())
    assert [(x["first"], x["second"]) for x in study["differences"]] == [("x", "y"), ("z", "y")]
    assert "x - y" in outcome.out
    assert "Choose from: x, y, z" in cli("report", *given, baseline="w").err
    assert "Choose from: soft, hard" in cli("compare", "--arms", "soft", "hard", baseline="w").err


def test_other_encoder_weights_are_another_arm(runs, tmp_path):
    other = altered(runs / "soft", tmp_path / "other", seed=1, encoder_weights="/x/tuned.pth")
    record = json.loads((other / "config.json").read_text())
    record["provenance"]["encoder"] = "resnet18-96-0123456789abcdef"
    (other / "config.json").write_text(json.dumps(record))
    rows = captioning.report([runs / "soft", other], tmp_path / "r.html")["cells"]
    assert len(rows) == 2 and any(row["arm"].endswith("-weights-012345") for row in rows)


@needs_chromium
def test_the_settings_of_many_models_keep_their_words_whole(browser, runs, tmp_path):
    arms = {f"model{n}": [altered(runs / "hard", tmp_path / str(n), lr=1 + n)] for n in range(12)}
    captioning.report(arms, page := tmp_path / "r.html")
    lines = """cell => {
        const text = new Range();
        text.selectNodeContents(cell);
        return text.getClientRects().length;
    }"""
    with visit(browser, page.as_uri(), viewport={"width": 900, "height": 400}) as tab:
        assert table_rows(tab, "settings")["lr"] == [f"{1 + n}.0" for n in range(12)]
        assert tab.locator("#table-settings td", has_text="estimator").evaluate(lines) == 1
        assert tab.evaluate("document.documentElement.scrollWidth") == 900

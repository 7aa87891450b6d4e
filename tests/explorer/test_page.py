"""The explorer in a real browser."""

import importlib.util
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
import requests
import torch

from captioning.data.vocabulary import SPECIALS
from captioning.encoders.encoder import build_encoder
from captioning.encoders.tiles import grid_boxes
from captioning.explorer import server
from captioning.explorer.session import Session
from captioning.inference import repeats
from captioning.inference.captioner import Captioner
from captioning.viz import maps
from tests.browser import LIT, OVERFLOWING, brightness, chromium, needs_chromium, visit
from tests.explorer.serving import GATEWAY, serving
from tests.support import picture

pytestmark = needs_chromium

PLAIN = [[True] * 3] * 3
PHONE = {"width": 390, "height": 664}  # what is left of a phone's screen under the browser's bars


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def session(models):
    return Session(models)


@pytest.fixture(scope="module")
def address(session):
    with serving(session) as address:
        yield address


@pytest.fixture(scope="module")
def shared_tab(browser, address):
    with visit(browser, address, viewport={"width": 1366, "height": 650}) as tab:
        yield tab


@pytest.fixture
def tab(shared_tab, photo):
    """On `photo`, which clears all steering and forcing."""
    shared_tab.mouse.move(0, 0)
    shared_tab.select_option("#method", "")
    shared_tab.set_input_files("#file", photo)
    shared_tab.fill("#text", "")
    captions(shared_tab)
    return shared_tab


def captions(tab):
    """Each model's words, once no request is running."""
    tab.wait_for_selector("#models[aria-busy=false]")
    return [line.split() for line in tab.locator(".words").all_inner_texts()]


def words_of(models, photo, **steering):
    return [model.caption(photo, **steering).words for model in models.values()]


def place(panel, x, y):
    box = panel.locator(".attention .photo").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def click_cell(panel, cell):
    row, column = divmod(int(cell), 3)
    panel.page.mouse.click(*place(panel, (column + 0.5) / 3, (row + 0.5) / 3))


def drag(panel, start, end):
    panel.page.mouse.move(*place(panel, *start))
    panel.page.mouse.down()
    panel.page.mouse.move(*place(panel, *end))
    panel.page.mouse.up()
    return captions(panel.page)


def swipe(panel, first, *others):
    """Drags a finger through places on the photograph."""
    finger = panel.page.context.new_cdp_session(panel.page)
    points = [[dict(zip("xy", place(panel, *at), strict=True))] for at in (first, *others)]
    for kind, point in zip(["Start", *["Move"] * len(others), "End"], [*points, []], strict=True):
        finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": point})
    return captions(panel.page)


def edges(tab):
    return [float(side.input_value()) for side in tab.locator("#steer input").all()]


def focused(tab):
    return tab.locator(":focus").inner_text()


def lit(panel):
    return panel.locator(".attention canvas").evaluate(LIT)


def force(tab, text, button="#continue"):
    tab.fill("#text", text)
    tab.click(button)
    return captions(tab)


def steer(tab, **edges):
    for side, value in edges.items():
        tab.fill(f"[name={side}]", str(value))
    tab.press("[name=left]", "Enter")
    return captions(tab)


def saved_text(tab):
    with tab.expect_download() as download:
        tab.click("[data-figure=svg]")
    captions(tab)
    return [x.text for x in ElementTree.parse(download.value.path()).iterfind(".//{*}text")]


def assert_the_first_screen_explains(tab):
    for part in ("#introduction", "#hint", ".attention .photo", ".words"):
        boxes = [found.bounding_box() for found in tab.locator(part).all()]
        assert boxes and all(
            0 <= box["y"] < box["y"] + box["height"] <= tab.viewport_size["height"] for box in boxes
        )
    assert not tab.evaluate(OVERFLOWING, "main *")


def test_the_first_screen_of_a_laptop(tab, models, photo):
    assert_the_first_screen_explains(tab)
    assert captions(tab) == words_of(models, photo)
    assert list(models)[1] in tab.locator("article h2").last.inner_text()


def test_a_dark_phone_by_touch_and_keyboard(browser, address):
    with visit(browser, address, viewport=PHONE, color_scheme="dark", has_touch=True) as tab:
        captions(tab)
        assert_the_first_screen_explains(tab)
        assert brightness(tab, "backgroundColor") < 50 < 200 < brightness(tab, "color")
        hard = tab.locator("article").last
        for cells_lit in (1, 9):  # a second tap lets go
            hard.locator(".words button").first.tap()
            assert np.sum(lit(hard)) == cells_lit
        tab.focus("#text")
        tab.keyboard.type("a red\n")
        assert [words[:2] for words in captions(tab)] == [["a", "red"]] * 2
        tab.locator(".photo").first.focus()
        for key in ("ArrowRight", "ArrowRight", "ArrowDown", "Enter"):
            tab.keyboard.press(key)
        captions(tab)
        assert edges(tab) == [33.3, 33.3, 66.7, 66.7]
        tab.keyboard.press("Tab")
        assert tab.locator(".detail").first.inner_text().startswith("a has")

        tab.tap("#draw")
        swipe(hard, (0.1, 0.2), (0.3, 0.5), (0.5, 0.9))
        assert edges(tab) == pytest.approx([10, 20, 50, 90], abs=1)
        assert tab.get_attribute("#draw", "aria-pressed") == "false"
        tab.select_option("#method", "integrated-gradients")
        assert not tab.evaluate(OVERFLOWING, "main *")


def test_a_finger_on_the_photograph_scrolls_and_does_not_steer(browser, address):
    with visit(browser, address, viewport=PHONE, has_touch=True) as tab:
        before, soft = captions(tab), tab.locator("article").first
        assert "Draw a region" in tab.inner_text("#hint") and "drag" not in tab.inner_text("#hint")
        assert swipe(soft, (0.1, 0.5), (0.5, 0.5), (0.9, 0.5)) == before
        assert swipe(soft, (0.5, 0.9), (0.5, 0.5), (0.5, 0.1)) == before
        tab.wait_for_function("scrollY > 20")
        assert edges(tab) == [0, 0, 100, 100] and "Steered" not in soft.inner_text()


def test_a_word_shows_its_map_until_the_pointer_leaves(tab, models, photo):
    soft, hard = tab.locator("article").all()
    expected = list(models.values())[1].caption(photo)
    hard.locator(".words button").nth(1).hover()
    assert lit(hard) == (expected.attention[1] > 0).tolist() and lit(soft) != PLAIN
    assert expected.alternatives[1][4][0] in hard.locator(".detail").inner_text()
    assert tab.locator(".words .current").count() == 2
    tab.mouse.move(0, 0)
    assert lit(soft) == lit(hard) == PLAIN and not tab.locator(".grey, .current").count()
    tab.click("#play")
    assert lit(hard) == (expected.attention[0] > 0).tolist()
    tab.click("#play")


def test_the_page_draws_a_map_as_python_does(tab):
    rng = np.random.default_rng(0)
    weights, boxes = rng.dirichlet(np.full(16, 0.2)).reshape(4, 4), grid_boxes(4, 4)
    boxes = (boxes + np.array([-0.1, -0.05, 0.1, 0.05])).clip(0, 1)
    arguments = [weights.ravel().tolist(), boxes.reshape(-1, 4).tolist()]
    found = tab.evaluate("([map, boxes]) => [...levels(map, boxes)]", arguments)
    np.testing.assert_allclose(found, maps.levels(weights, boxes, (64, 64)).ravel(), atol=1e-5)


def test_a_cell_lists_every_word_that_looked_there(tab):
    words, _ = force(tab, "a red star and a blue star above a green star", "#explain")
    click_cell(soft := tab.locator("article").first, 4)
    assert sorted(soft.locator(".detail span").all_inner_texts()) == sorted(words)
    assert lit(soft) == PLAIN


def test_steering_draws_the_cells_that_were_kept(tab, models, photo):
    assert not tab.is_visible("#caveat")
    soft = tab.locator("article").first
    found = drag(soft, (0.68, 0.02), (0.76, 0.1))  # this misses the centre of its cell
    assert found == words_of(models, photo, region=(0.68, 0.02, 0.76, 0.1))
    assert lit(soft) == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert "1 of 9 cells" in soft.inner_text() and "something outside" in tab.inner_text("#caveat")


def test_a_drag_with_no_width_is_still_a_region(tab):
    drag(soft := tab.locator("article").first, (0.5, 0.1), (0.5, 0.9))
    assert lit(soft) == [[0, 1, 0]] * 3


def test_a_saved_figure_has_the_chosen_words(tab):
    words, _ = force(tab, "a red star and a blue cross", "#explain")

    def drawn():
        return [text for text in saved_text(tab) if text in words]

    buttons = tab.locator("article").first.locator(".words button")
    buttons.nth(4).click()
    buttons.nth(2).click(modifiers=["Shift"])
    tab.check("#several")
    buttons.nth(6).click()
    buttons.nth(6).click()
    tab.uncheck("#several")
    assert "“a”, “star”, for each" in tab.inner_text("#save") and drawn() == ["star", "a"] * 2
    tab.keyboard.press("Escape")
    assert "all words" in tab.inner_text("#save") and not tab.locator(".chosen").count()


def test_a_saved_figure_tells_of_steering_and_forcing(tab):
    steer(tab, right=33)
    assert force(tab, "a <b>zebra", "#explain") == [["a", "b", "zebra"]] * 2
    assert "Unknown to this model: b, zebra" in tab.locator("article").last.inner_text()
    texts = saved_text(tab)
    assert "soft: a b zebra" in texts and "Steered to the 3 of 9 cells" in " ".join(texts)
    assert (texts.count("forced"), texts.count("unknown")) == (2, 4)
    assert "Saved figure.svg" in tab.inner_text("#status")


def test_a_bad_value_is_named_beside_its_field_and_changes_nothing(tab, models, photo):
    good = force(tab, "a blue")
    for text, message in (("", "Type a caption"), ("?!", "has no words")):
        assert force(tab, text, "#explain") == good and message in tab.inner_text("#force .error")
    assert steer(tab, left=80, right=20) == good
    assert "left edge" in tab.inner_text("#steer .error")
    assert steer(tab, left=0, right=120) == good and "0 to 100" in tab.inner_text("#steer .error")
    assert steer(tab, right=50) == words_of(models, photo, prefix="a blue", region=(0, 0, 0.5, 1))
    assert not tab.inner_text("#steer .error")


def test_the_last_action_wins(tab, session, models, photo):
    other = photo.with_stem("0001")
    with session.lock:  # so that every request is still running
        tab.click("[data-photo='cat.jpg']")
        tab.set_input_files("#file", other)
        tab.fill("#text", "two blue")
        tab.click("#continue")
        tab.fill("#text", "a draft")
    assert captions(tab) == words_of(models, other, prefix="two blue")
    assert tab.input_value("#text") == "a draft"
    assert tab.evaluate("state.photo.file.name") == other.name


def test_moving_a_cell_writes_the_caption_afresh_from_that_word(tab, models, photo):
    soft, hard = tab.locator("article").all()
    model, before = list(models.values())[1], captions(tab)
    own = model.caption(photo)
    assert not soft.locator(".move").is_visible()
    hard.locator(".move").click()
    hard.locator(".words button").nth(1).click()
    for cell in {0, 8} - {own.attention[1].argmax()}:
        click_cell(hard, cell)
        unmoved, words = captions(tab)
        weights = np.stack([own.attention[0], np.eye(9)[cell].reshape(3, 3)])
        expected = model.explain(photo, " ".join(words[:2]), attention=weights)
        assert unmoved == before[0] and words[0] == own.words[0]
        assert lit(hard) == (weights[1] > 0).tolist()
        chances = hard.locator("meter").evaluate_all("all => all.map(meter => meter.value)")
        assert chances == pytest.approx([p for _, p in expected.alternatives[1]], abs=1e-5)
        assert chances != pytest.approx([p for _, p in own.alternatives[1]], abs=1e-5)
        assert hard.locator(".moved").count() == 1 and not hard.locator(".forced").count()
    assert saved_text(tab).count("moved") == 1
    hard.locator(".undo").click()
    assert captions(tab) == before
    steer(tab, right=33)
    click_cell(hard, 8)
    captions(tab)
    assert "Steering hides that cell" in hard.inner_text()


def script(model, monkeypatch, chances):
    """The model's words get the probabilities `chances(position, previous word, cell)`."""
    step, words = model.decoder.step, model.vocabulary.words

    def scripted(memory, state, previous, position, readout):
        state, logits, attention = step(memory, state, previous, position, readout)
        logits = torch.full_like(logits, -30)
        for n, token in enumerate(previous[0]):
            cell = attention.weights[0, n].argmax()
            for word, chance in chances(position[0, n], words[token], cell).items():
                logits[0, n, words.index(word)] = np.log(chance)
        return state, logits, attention

    monkeypatch.setattr(model.decoder, "step", scripted)


def says(model, monkeypatch, text):
    words = [*text.split(), "<end>"]
    script(model, monkeypatch, lambda n, *_: {words[min(n, len(words) - 1)]: 1})


def test_a_move_lands_on_the_word_that_is_shown_for_another_models_word(tab, models, monkeypatch):
    def hard_words(n, _, cell):
        return {["a", "green" if cell == 8 else "red", "star", "red", "<end>"][min(n, 4)]: 1}

    soft_model, hard_model = models.values()
    script(soft_model, monkeypatch, lambda n, *_: {["a", "blue", "red", "<end>"][min(n, 3)]: 1})
    script(hard_model, monkeypatch, hard_words)
    assert force(tab, "")[1] == ["a", "red", "star", "red"]
    soft, hard = tab.locator("article").all()
    hard.locator(".move").click()
    soft.locator(".words button").nth(2).click()
    for cell in (8, 7):  # after the first move, the soft model's word is only later in the caption
        click_cell(hard, cell)
        assert captions(tab)[1][1] == ("green" if cell == 8 else "red")
        assert hard.locator(".words button:nth-child(2).moved.current").count() == 1
    tab.keyboard.press("Escape")
    assert not tab.is_visible("#moving")


def test_a_saved_figure_has_no_word_that_only_stands_in_the_place_of_a_chosen_one(
    tab, models, monkeypatch
):
    for model, words in zip(models.values(), ("a blue star", "a red cross"), strict=True):
        says(model, monkeypatch, words)
    force(tab, "")
    soft, hard = tab.locator("article").all()
    soft.locator(".words button").nth(1).click()
    assert (
        hard.locator(".by-position").inner_text() == "red" and not hard.locator(".chosen").count()
    )
    assert [x for x in saved_text(tab) if x in ("blue", "red")] == ["blue"]


def test_a_word_that_steering_banned_is_listed_and_marked(tab, models, monkeypatch):
    model, soft = models["soft"], tab.locator("article").first
    first, second = "star", "cross"
    table = [{first: 1}, {first: 0.7, second: 0.3}]
    script(model, monkeypatch, lambda n, *_: table[n] if n < 2 else {"<end>": 1})
    monkeypatch.setattr(model, "settings", replace(model.settings, no_repeat=2))
    for name in ("FEWEST_WORDS", "ALIKE"):  # for this small vocabulary
        monkeypatch.setattr(repeats, name, 0)
    monkeypatch.setattr(repeats, "COMMON", len(SPECIALS))
    assert force(tab, "")[0] == [first, first]
    assert steer(tab, right=33)[0] == [first, second]
    soft.locator(".words button").nth(1).hover()
    assert soft.locator(".detail div").first.inner_text().split() == [first, "banned", "70%"]
    assert soft.locator(".banned").count() == 1
    assert f"ban on repeats ruled out the likelier “{first}”" in soft.inner_text()


def test_the_page_says_why_a_likelier_word_was_not_written(tab, models, monkeypatch):
    def chances(n, previous, _):
        third = {"star": 1} if previous == "blue" else {}  # after red, any word is as likely
        table = [{"a": 1}, {"red": 0.6, "blue": 0.4}, third, {"a": 1}, {"blue": 0.7, "green": 0.3}]
        return table[n] if n < 5 else {"<end>": 1}

    def about(word):
        soft.locator(".words button").nth(word).hover()
        return soft.locator(".detail p").inner_text()

    script(model := models["soft"], monkeypatch, chances)
    monkeypatch.setattr(model, "settings", replace(model.settings, no_repeat=2, beam=3))
    soft = tab.locator("article").first
    assert force(tab, "a")[0] == ["a", "blue", "star", "a", "green"]
    assert "You gave it" in about(0) and "likelier" not in about(2)
    assert "beam search" in about(1) and "“red”" in about(1) and "ban" not in about(1)
    assert "ban on repeats ruled out the likelier “blue”" in about(4) and "beam" not in about(4)


def test_the_map_can_be_the_posterior(tab, models, photo):
    hard, expected = tab.locator("article").last, list(models.values())[1].caption(photo)
    tab.select_option("#map", "posterior")
    hard.locator(".words button").nth(1).click()
    assert f"peak is {expected.posterior[1].max():.0%}" in hard.inner_text()
    assert hard.locator(".attention .grey + figcaption").inner_text() == "posterior"
    assert "the map after the word" in " ".join(saved_text(tab))
    tab.select_option("#map", "attention")


def test_a_hard_model_can_be_read_by_its_marginal(tab, models, photo):
    soft, hard = tab.locator("article").all()
    expected = list(models.values())[1].caption(photo, readout="marginal")
    assert not soft.locator(".readout").is_visible()
    hard.locator(".readout").select_option("marginal")
    assert captions(tab)[1] == expected.words and not hard.locator(".move").is_visible()
    assert tab.evaluate("panels[1].result.log_prob") == pytest.approx(expected.log_prob)
    hard.locator(".words button").nth(1).click()
    for name in ("posterior", "attention"):
        tab.select_option("#map", name)
        assert f"peak is {getattr(expected, name)[1].max():.0%}" in hard.inner_text()
        assert hard.locator(".attention .grey + figcaption").inner_text().startswith(name)
    assert "(marginal)" in " ".join(saved_text(tab))
    hard.locator(".readout").select_option("argmax")
    captions(tab)


def test_a_read_out_is_explained_and_the_marginal_shows_where_a_word_came_from(tab, models, photo):
    hard, model = tab.locator("article").last, list(models.values())[1]
    usual, meanings = model.caption(photo).text, set()
    for readout in ("sample", "expected", "marginal"):
        hard.locator(".readout").select_option(readout)
        words = captions(tab)[1]
        meaning = hard.locator(".readout-meaning").inner_text()
        meanings.add(meaning.partition(". ")[0])
        assert ("the same caption" if " ".join(words) == usual else f"“{usual}”") in meaning
    assert len(meanings) == 3

    posterior = model.caption(photo, readout="marginal").posterior[1].ravel()
    order = np.argsort(-posterior)
    sources = order[: np.searchsorted(posterior[order].cumsum(), 0.5) + 1]
    hard.locator(".words button").nth(1).click()
    assert f"gave it {posterior[sources].sum():.0%} of that probability" in hard.inner_text()
    outline = """(canvas, colour) => {
        const pen = canvas.getContext("2d"), pixels = pen.getImageData(0, 0, canvas.width, canvas.height).data;
        const hex = (n) => "#" + [0, 1, 2].map((c) => pixels[4 * n + c].toString(16).padStart(2, 0)).join("");
        const found = [...Array(pixels.length / 4).keys()].filter((n) => hex(n) === colour);
        const across = found.map((n) => n % canvas.width / canvas.width);
        return [Math.min(...across), found[0] / pixels.length * 4, Math.max(...across), found.at(-1) / pixels.length * 4];
    }"""  # noqa: E501
    boxes = grid_boxes(3, 3).reshape(-1, 4)[sources]
    drawn = hard.locator(".attention canvas").evaluate(outline, maps.CELL_COLOUR.lower())
    assert drawn == pytest.approx([*boxes[:, :2].min(0), *boxes[:, 2:].max(0)], abs=0.03)
    hard.locator(".readout").select_option("argmax")
    captions(tab)
    assert "one cell that has the most" in hard.inner_text() and "gave it" not in hard.inner_text()


def test_the_chosen_word_stays_while_the_arrow_keys_change_the_read_out(
    tab, session, models, monkeypatch
):
    hard, model = tab.locator("article").last, list(models.values())[1]
    describe = model.describe
    texts = {"argmax": "a red star", "sample": "a blue cross", "expected": "a star"}

    def by_readout(features, images, request):
        words = texts.get(request.readout, "two red star").split()
        return describe(features, images, replace(request, words=words, whole=True))

    monkeypatch.setattr(model, "describe", by_readout)
    force(tab, "")
    hard.locator(".words button").nth(2).press("Enter")
    hard.locator(".readout").press("ArrowDown")
    captions(tab)
    assert hard.locator(".by-position").inner_text() == "cross"
    assert "this caption has no “star”" in hard.inner_text()
    hard.locator(".readout").press("ArrowDown")
    assert captions(tab)[1] == ["a", "star"]
    assert hard.locator(".current.chosen").inner_text() == "star"
    with session.lock:  # so that the keys are ahead of the answers
        for _ in range(2):
            hard.locator(".readout").press("ArrowUp")
    assert captions(tab)[1] == ["a", "red", "star"]
    assert hard.locator(".readout:focus").input_value() == "argmax"
    assert hard.locator(".current.chosen").inner_text() == "star"


def test_typed_text_stays_for_the_next_photograph(tab, models, photo):
    other = photo.with_stem("0001")
    force(tab, "a blue")
    tab.set_input_files("#file", other)
    assert captions(tab) == words_of(models, other) and tab.input_value("#text") == "a blue"
    tab.fill("#text", "two red")
    tab.click("[data-photo='cat.jpg']")
    captions(tab)
    tab.click("#continue")
    assert [words[:2] for words in captions(tab)] == [["two", "red"]] * 2


def test_a_dropped_folder_is_called_a_folder(tab, tmp_path):
    picture(tmp_path / "holiday" / "one.png")
    before, mouse = captions(tab), tab.context.new_cdp_session(tab)
    data = {"items": [], "files": [str(tmp_path / "holiday")], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        mouse.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 20, "data": data})
    tab.wait_for_selector("#photos .error:has-text('“holiday” is a folder')")
    assert captions(tab) == before and not tab.is_visible("#offline")


def test_a_file_that_has_gone_is_not_blamed_on_the_server(tab, session, photo, tmp_path):
    (gone := tmp_path / "gone.png").write_bytes(photo.read_bytes())
    with session.lock:  # so that the file is not read until it has gone
        tab.click("#free")
        tab.set_input_files("#file", gone)
        gone.unlink()
    captions(tab)
    assert "“gone.png” cannot be read" in tab.inner_text("#photos")
    assert not tab.is_visible("#offline")


def test_a_restarted_server_is_given_the_very_same_photograph(browser, models, photo):
    chances = "panels.map((panel) => panel.result.word_log_probs)"
    session = Session(models)
    with serving(session) as address, visit(browser, address) as tab:
        tab.set_input_files("#file", photo)
        before = captions(tab), tab.evaluate(chances)
        for _ in range(2):
            session.__init__(models)  # all that a restart loses
            tab.reload()
            assert (captions(tab), tab.evaluate(chances)) == before
        session.__init__(models)
        tab.evaluate("history.replaceState(null, '')")  # as for a file too large to keep
        tab.reload()
        assert captions(tab) == [[], []] and "Choose it again" in tab.inner_text("#photos")


def test_each_term_is_explained_in_sight(tab):
    notes = " ".join(tab.locator(".note:visible").all_inner_texts())
    assert all(
        line in notes for line in ("The posterior shows", "Steering lets", "An attribution shows")
    )


def test_the_focus_stays_after_an_action(tab, session):
    hard = tab.locator("article").last
    with session.lock:  # so that the words are replaced while one has the focus
        tab.fill("#text", "a blue")
        tab.press("#text", "Enter")
        hard.locator(".words button").nth(1).focus()
    captions(tab)
    assert focused(tab) == "blue"
    hard.locator(".move").press("Enter")
    for key in ("ArrowRight", "Enter"):
        hard.locator(".attention .photo").press(key)
    captions(tab)
    assert hard.locator(".photo:focus").count() == 1
    hard.locator(".undo").press("Enter")
    captions(tab)
    assert focused(tab) == "Move a word's cell"


@contextmanager
def passes_through(encoder, wait=lambda: None):
    """Yields a list that grows with each batch that is encoded."""
    passes = []
    with encoder.register_forward_hook(lambda *_: passes.append(wait())):
        yield passes


@pytest.mark.parametrize("method", ["gradient", "occlusion", "integrated-gradients"])
def test_an_attribution_is_shown_beside_the_attention_and_kept(tab, models, photo, method):
    hard, model = tab.locator("article").last, list(models.values())[1]
    force(tab, "red", "#explain")
    tab.select_option("#method", method)
    hard.locator(".words button").click()
    hard.locator(".attribute").click()
    captions(tab)
    expected = model.attribute(photo, "red", method)[0].clip(min=0)
    drawn, _ = tab.evaluate(f"panels[1].result.attributions['{method}'][0]")
    assert drawn == pytest.approx(expected / expected.sum())
    assert f"peak {expected.max():.2g}" in hard.inner_text()
    assert hard.locator(".attribution .grey").is_visible() and np.sum(lit(hard)) == 1
    with passes_through(model.encoder) as passes:
        force(tab, "blue", "#explain")
        force(tab, "red", "#explain")
        hard.locator(".words button").click()
        assert hard.locator(".attribution .grey").is_visible()
        if method == "gradient":
            hard.locator(".attribute").click()
            assert saved_text(tab).count(f"peak {expected.max():.2g}") == 1
    assert not passes


def test_an_attribution_starts_only_on_request_and_is_cancelled_on_the_server(tab, session, models):
    soft, started, go_on = tab.locator("article").first, threading.Event(), threading.Event()
    with passes_through(models["soft"].encoder, lambda: started.set() or go_on.wait(60)) as passes:
        soft.locator(".words button").first.click()
        for _ in range(3):
            tab.press("#method", "ArrowDown")
        captions(tab)
        assert tab.input_value("#method") == "integrated-gradients" and not started.is_set()
        soft.locator(".attribute").press("Enter")
        assert started.wait(60) and focused(tab) == "Cancel"
        with tab.expect_response("**/cancel/*"):
            tab.keyboard.press("Enter")
        go_on.set()
        captions(tab)
    assert len(passes) == 1 and not session.lock.locked()
    assert "not made yet" in soft.inner_text() and focused(tab) == "Attribute the word"


def hand_over(tab, event, target, content, text=""):
    """Drop or paste a file, with any text that comes with it."""
    script = """(target, [event, bytes, text]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "IMG_0001"));
        data.setData("text/plain", text);
        const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
        return target.dispatchEvent(new (event === "drop" ? DragEvent : ClipboardEvent)(event, options));
    }"""  # noqa: E501
    return tab.locator(target).evaluate(script, [event, list(content), text])


def test_a_refused_file_loses_nothing_and_its_message_goes(tab):
    before = force(tab, "a blue")
    tab.fill("#text", "a draft")
    tab.fill("[name=left]", "120")
    tab.press("[name=left]", "Enter")
    hand_over(tab, "drop", "h1", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(50))
    assert captions(tab) == before and "[heic]" in tab.inner_text("#photos .error")
    hand_over(tab, "drop", "h1", b"some text")
    assert captions(tab) == before and "not an image" in tab.inner_text("#photos .error")
    assert tab.input_value("#text") == "a draft" and edges(tab)[0] == 120
    tab.click("#continue")
    captions(tab)
    assert tab.locator(".error:visible").all_inner_texts() == [
        "Give each edge as a number from 0 to 100."
    ]
    tab.fill("[name=left]", "20")
    assert not tab.locator(".error:visible").count()


@pytest.mark.parametrize("installed", [False, True])
def test_heic_is_offered_only_where_it_can_be_read(tab, monkeypatch, installed):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: installed if name == "pillow_heif" else find(name, *rest),
    )
    tab.reload()
    captions(tab)
    offered = tab.get_attribute("#file", "accept").split(",")
    assert ".jpg" in offered and "image/*" not in offered and (".heic" in offered) == installed


def test_pasted_text_does_not_replace_the_photograph(tab, photo):
    def shown():
        captions(tab)
        return tab.locator(".photo img").first.get_attribute("src")

    before, other = shown(), photo.with_stem("0001").read_bytes()
    left_to_the_browser = hand_over(tab, "paste", "#text", other, "a dog")
    assert left_to_the_browser and shown() == before
    hand_over(tab, "paste", "#text", other)
    assert shown() != before


def test_a_sliver_is_captioned_and_saved(tab, models, tmp_path):
    picture(sliver := tmp_path / "sliver.png", size=(5000, 3))
    tab.set_input_files("#file", sliver)
    assert captions(tab) == words_of(models, sliver)
    assert tab.locator(".photo").first.bounding_box()["height"] > 30
    assert "photograph" in saved_text(tab)


@pytest.mark.slow
def test_a_stopped_server_is_noticed_and_a_reload_loses_nothing(browser, models, photo):
    with serving(Session(models)) as address:
        visiting = visit(browser, address)
        tab = visiting.__enter__()
        tab.set_input_files("#file", photo)
        steer(tab, right=50)
        before = force(tab, "a blue")
        tab.select_option("#style", "spotlight")
        tab.reload()
        assert captions(tab) == before
    tab.wait_for_selector("#offline:visible")  # with nothing pressed
    assert force(tab, "a red") == before
    with serving(Session(models), urlsplit(address).port):
        tab.wait_for_selector(".words:has-text('a red') .forced:text('red')")
        captions(tab)
        assert not tab.is_visible("#offline")
        tab.reload()
        assert [words[:2] for words in captions(tab)] == [["a", "red"]] * 2
        values = [tab.input_value(field) for field in ("#text", "[name=right]", "#style")]
        assert values == ["a red", "50", "spotlight"]
        visiting.__exit__(None, None, None)


@pytest.mark.parametrize("origin", [GATEWAY, "https://other.test"])
def test_through_an_https_proxy_that_was_named(browser, address, origin):
    """The browser's own routing stands in for the proxy, which serves the page under a path."""
    outside = f"{origin}/user/me/proxy/8765/"

    def forward(route, request):
        inside = request.url.replace(outside, address)
        headers = request.headers | ({"origin": origin} if request.method == "POST" else {})
        body = (
            request.post_data_buffer if "/photos" not in inside else server.PHOTOS[0].read_bytes()
        )
        answer = requests.request(request.method, inside, headers=headers, data=body, timeout=60)
        route.fulfill(status=answer.status_code, headers=dict(answer.headers), body=answer.content)

    with browser.new_page() as tab:
        tab.route(f"{outside}**", forward)
        tab.goto(outside)
        assert all(captions(tab)) == (origin == GATEWAY)
        assert (f"--origin {origin}" in tab.inner_text("#photos")) == (origin != GATEWAY)


def test_a_tile_is_drawn_as_its_own_box_and_steered_as_in_python(browser, models, photo):
    _, hard = models.values()
    settings = replace(hard.settings, tiles=(0.7,), grid=2, image_size=32)
    model = Captioner(
        settings, hard.vocabulary, build_encoder(settings, hard.encoder.device, "fp32")
    )
    expected = model.explain(photo, "red", region=(0, 0, 0.3, 0.3))
    assert expected.attention[0, 0, 0] == 1
    with serving(Session({"tiles": model})) as address, visit(browser, address) as tab:
        tab.set_input_files("#file", photo)
        steer(tab, right=30, bottom=30)
        force(tab, "red", "#explain")
        assert tab.evaluate("panels[0].result.log_prob") == pytest.approx(expected.log_prob)
        tab.locator(".words button").hover()
        assert lit(tab) == [[1, 1, 0], [1, 1, 0], [0, 0, 0]]
        assert "greyed" in tab.inner_text("article")


def test_a_plug_in_with_several_heads_and_a_sentinel(browser, models, photo, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "decoders")
    _, hard = models.values()
    parts = {"decoder": "multi_head_decoder:MultiHead", "sentinel": True, "readout": "sample"}
    model = Captioner(replace(hard.settings, **parts), hard.vocabulary, hard.encoder)
    model.decoder.sentinel.score[-1].bias.data += 20  # about as likely as a cell
    torch.manual_seed(0)
    expected = model.explain(photo, text := "a red star and a blue cross")
    with serving(Session({"heads": model})) as address, visit(browser, address) as tab:
        tab.set_input_files("#file", photo)
        force(tab, text, "#explain")
        script = "words => words.map(x => parseFloat(x.style.getPropertyValue('--picture')) / 100)"
        bars = tab.locator(".words button").evaluate_all(script)
        assert bars == pytest.approx(expected.picture_share) and min(bars) < 1
        tab.locator(".words button").nth(word := int(np.argmin(bars))).hover()
        assert f"It used the picture {bars[word]:.0%}" in tab.inner_text(".detail")
        assert lit(tab) == (expected.attention[word] > 0).tolist() and np.sum(lit(tab)) > 1
        assert f"picture {bars[word]:.0%}" in saved_text(tab)

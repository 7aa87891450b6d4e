"""The explorer in a real browser."""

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

from captioning.encoders.encoder import build_encoder
from captioning.encoders.tiles import grid_boxes
from captioning.explorer import server
from captioning.explorer.session import Session
from captioning.inference.captioner import Captioner
from captioning.viz import maps
from tests.browser import LIT, OVERFLOWING, brightness, chromium, needs_chromium, visit
from tests.support import picture

pytestmark = needs_chromium

PLAIN = [[True] * 3] * 3
GATEWAY = "https://gateway.test"
PHONE = {"width": 390, "height": 664}  # what is left of a phone's screen under the browser's bars


@contextmanager
def serving(session, port=0):
    with server.listen(session, "127.0.0.1", port, [GATEWAY]) as (running, address):
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield address
        running.shutdown()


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
    shared_tab.set_input_files("#file", photo)
    settled(shared_tab)
    return shared_tab


def settled(tab):
    """Each model's words, once no request is running."""
    tab.wait_for_selector("#models[aria-busy=false]")
    return [line.split() for line in tab.locator(".words").all_inner_texts()]


def words_of(models, photo, **steering):
    return [model.caption(photo, **steering).words for model in models.values()]


def place(panel, x, y):
    box = panel.locator(".photo").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def click_cell(panel, cell):
    row, column = divmod(int(cell), 3)
    panel.page.mouse.click(*place(panel, (column + 0.5) / 3, (row + 0.5) / 3))


def lit(panel):
    return panel.locator(".photo canvas").evaluate(LIT)


def force(tab, text, button="#continue"):
    tab.fill("#text", text)
    tab.click(button)
    return settled(tab)


def steer(tab, **edges):
    for side, value in edges.items():
        tab.fill(f"[name={side}]", str(value))
    tab.press("[name=left]", "Enter")
    return settled(tab)


def saved_text(tab):
    with tab.expect_download() as download:
        tab.click("[data-figure=svg]")
    settled(tab)
    return [x.text for x in ElementTree.parse(download.value.path()).iterfind(".//{*}text")]


def assert_the_first_screen_explains(tab):
    for part in ("#introduction", "#hint", ".photo", ".words"):
        boxes = [found.bounding_box() for found in tab.locator(part).all()]
        assert boxes and all(
            0 <= box["y"] < box["y"] + box["height"] <= tab.viewport_size["height"] for box in boxes
        )
    assert not tab.evaluate(OVERFLOWING, "main *")


def test_the_first_screen_of_a_laptop(tab, models, photo):
    assert_the_first_screen_explains(tab)
    assert settled(tab) == words_of(models, photo)
    assert list(models)[1] in tab.locator("article h2").last.inner_text()


def test_a_dark_phone_by_touch_and_keyboard(browser, address):
    with visit(browser, address, viewport=PHONE, color_scheme="dark", has_touch=True) as tab:
        settled(tab)
        assert_the_first_screen_explains(tab)
        assert brightness(tab, "backgroundColor") < 50 < 200 < brightness(tab, "color")
        hard = tab.locator("article").last
        for cells_lit in (1, 9):  # a second tap lets go
            hard.locator(".words button").first.tap()
            assert np.sum(lit(hard)) == cells_lit
        tab.focus("#text")
        tab.keyboard.type("a red\n")
        assert [words[:2] for words in settled(tab)] == [["a", "red"]] * 2
        tab.locator(".photo").first.focus()
        for key in ("ArrowRight", "ArrowRight", "ArrowDown", "Enter"):
            tab.keyboard.press(key)
        settled(tab)
        sides = [side.input_value() for side in tab.locator("#steer input").all()]
        assert sides == ["33.3", "33.3", "66.7", "66.7"]
        tab.keyboard.press("Tab")
        assert tab.locator(".detail").first.inner_text().startswith("a has")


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
    tab.mouse.move(*place(soft, 0.68, 0.02))  # this misses the centre of its cell
    tab.mouse.down()
    tab.mouse.move(*place(soft, 0.76, 0.1))
    tab.mouse.up()
    assert settled(tab) == words_of(models, photo, region=(0.68, 0.02, 0.76, 0.1))
    assert lit(soft) == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert "1 of 9 cells" in soft.inner_text() and "Do not trust" in tab.inner_text("#caveat")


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
    assert settled(tab) == words_of(models, other, prefix="two blue")
    assert tab.input_value("#text") == "a draft"
    assert tab.evaluate("state.photo.file.name") == other.name


def test_moving_a_cell_writes_the_caption_afresh_from_that_word(tab, models, photo):
    soft, hard = tab.locator("article").all()
    model, before = list(models.values())[1], settled(tab)
    own = model.caption(photo)
    assert not soft.locator(".move").is_visible()
    hard.locator(".move").click()
    hard.locator(".words button").nth(1).click()
    for cell in {0, 8} - {own.attention[1].argmax()}:
        click_cell(hard, cell)
        unmoved, words = settled(tab)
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
    assert settled(tab) == before
    steer(tab, right=33)
    click_cell(hard, 8)
    settled(tab)
    assert "Steering hides that cell" in hard.inner_text()


@pytest.mark.parametrize("method", ["gradient", "occlusion", "integrated-gradients"])
def test_the_map_can_be_an_attribution(tab, models, photo, method):
    force(tab, "red", "#explain")
    tab.select_option("#map", method)
    settled(tab)
    (hard := tab.locator("article").last).locator(".words button").hover()
    expected = list(models.values())[1].attribute(photo, "red", method).clip(min=0).ravel()
    assert tab.evaluate("panels[1].result.maps[0]") == pytest.approx(expected / expected.sum())
    assert f"peak is {expected.max():.2g}" in hard.inner_text() and hard.locator(".grey").count()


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


def test_a_heic_file_opens_or_the_message_names_the_extra(tab):
    before = settled(tab)
    hand_over(tab, "drop", "h1", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(50))
    assert settled(tab) == before and "[heic]" in tab.inner_text("#photos .error")
    hand_over(tab, "drop", "h1", b"some text")
    assert settled(tab) == before and "not an image" in tab.inner_text("#photos .error")


def test_pasted_text_does_not_replace_the_photograph(tab, photo):
    def shown():
        settled(tab)
        return tab.locator(".photo img").first.get_attribute("src")

    before, other = shown(), photo.with_stem("0001").read_bytes()
    left_to_the_browser = hand_over(tab, "paste", "#text", other, "a dog")
    assert left_to_the_browser and shown() == before
    hand_over(tab, "paste", "#text", other)
    assert shown() != before


def test_a_sliver_is_captioned_and_saved(tab, models, tmp_path):
    picture(sliver := tmp_path / "sliver.png", size=(5000, 3))
    tab.set_input_files("#file", sliver)
    assert settled(tab) == words_of(models, sliver)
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
        assert settled(tab) == before
    tab.wait_for_selector("#offline:visible")  # with nothing pressed
    assert force(tab, "a red") == before
    with serving(Session(models), urlsplit(address).port):
        tab.wait_for_selector(".words:has-text('a red') .forced:text('red')")
        settled(tab)
        assert not tab.is_visible("#offline")
        tab.reload()
        assert [words[:2] for words in settled(tab)] == [["a", "red"]] * 2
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
        assert all(settled(tab)) == (origin == GATEWAY)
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

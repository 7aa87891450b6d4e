import socket
import threading

import pypdf
import pytest
import requests

import captioning
from captioning.explorer import server, session
from tests.browser import LIT, OVERFLOWING, brightness, chromium, needs_chromium, visit
from tests.support import launch

NASTY = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def models(runs):
    return {"soft": captioning.load(runs / "soft"), NASTY: captioning.load(runs / "hard")}


@pytest.fixture(scope="module")
def photo(toy):
    return toy / "scenes" / "0040.png"


@pytest.fixture
def client(models):
    return server.build_app(session.Session(models), "127.0.0.1").test_client()


def test_it_answers_as_the_python_interface_does(client, models, photo):
    key = client.post("/photos", data=photo.read_bytes()).json["photo"]
    asked = {"photo": key, "text": "a zebra", "region": [0, 0, 0.5, 1]}
    for found, model in zip(
        client.post("/captions", json=asked).json, models.values(), strict=True
    ):
        expected = model.caption(photo, prefix="a zebra", region=asked["region"])
        assert expected.details().items() <= found.items()


def test_it_refuses_strangers_and_bad_input(client, photo, monkeypatch):
    assert client.get("/").status_code == 200
    for headers in ({"Host": "example.org"}, {"Origin": "http://example.org"}, {"Origin": "null"}):
        assert client.post("/photos", data=photo.read_bytes(), headers=headers).status_code == 403
    for path in ("/server.py", "/index.html", "/..%2fserver.py", "/static/x", str(photo)):
        assert client.get(path, follow_redirects=True).status_code == 404
    assert "not an image" in client.post("/photos", data=b"text").json["error"]
    assert "40 MB" in client.post("/photos", data=bytes(server.MAX_UPLOAD + 1)).json["error"]
    monkeypatch.setattr(session, "KEPT", 1)
    old, new = (
        client.post("/photos", data=path.read_bytes()).json["photo"]
        for path in (photo.with_stem("0001"), photo)
    )
    assert client.post("/captions", json={"photo": old}).status_code == 410
    for odd in ([], {"photo": new, "text": 5}, {"photo": new, "region": {"a": 1}}):
        assert client.post("/captions", json=odd).status_code == 400


def test_only_a_page_opened_to_the_network_answers_to_addresses(models):
    def status(host, name):
        client = server.build_app(session.Session(models), host).test_client()
        return client.get("/", headers={"Host": name}).status_code

    assert status("127.0.0.1", "192.0.2.1:80") == status("0.0.0.0", "example.org") == 403
    assert status("0.0.0.0", "192.0.2.1:80") == status("127.0.0.1", "[::1]:80") == 200


def test_the_command_prints_its_address(runs, cli):
    with launch("explore", runs / "soft", "--port", 0) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            assert "soft attention" in requests.get(address, timeout=60).text
        finally:
            process.terminate()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("explore", runs / "soft", port=taken.getsockname()[1]).err


@pytest.fixture(scope="module")
def site(models):
    with server.listen(session.Session(models), "127.0.0.1", 0) as (running, address):
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        with chromium() as browser:
            yield browser, address
        running.shutdown()


def settled(tab):
    tab.wait_for_selector("#models[aria-busy=false]")
    return [line.split() for line in tab.locator(".words").all_inner_texts()]


@needs_chromium
def test_pointing_steering_forcing_and_saving(site, models, photo):
    with visit(*site) as tab:
        settled(tab)
        tab.set_input_files("#file", photo)
        expected = [model.caption(photo) for model in models.values()]
        assert settled(tab) == [result.words for result in expected]
        hard = tab.locator("article").last
        assert NASTY in hard.locator("h2").inner_text()

        hard.locator(".words button").nth(1).hover()
        assert hard.locator("canvas").evaluate(LIT) == (expected[1].attention[1] > 0).tolist()
        assert expected[1].alternatives[1][4][0] in hard.locator(".detail").inner_text()
        assert tab.locator(".words .current").count() == 2

        box = hard.locator(".photo").bounding_box()

        def at(x, y):
            return box["x"] + x * box["width"], box["y"] + y * box["height"]

        row, column = divmod(int(expected[1].attention[0].argmax()), 3)
        tab.mouse.click(*at((column + 0.5) / 3, (row + 0.5) / 3))
        assert hard.locator(".detail span").first.inner_text() == expected[1].words[0]

        tab.mouse.move(*at(0.7, 0.02))
        tab.mouse.down()
        tab.mouse.move(*at(0.98, 0.3))
        tab.mouse.up()
        assert settled(tab)[1] == models[NASTY].caption(photo, region=(0.7, 0, 1, 0.3)).words
        tab.click("#play")
        assert hard.locator("canvas").evaluate(LIT) == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]

        tab.fill("#text", "a <b>zebra")
        tab.click("#explain")
        assert settled(tab) == [["a", "b", "zebra"]] * 2
        assert "Unknown to this model: b, zebra" in hard.inner_text()
        with tab.expect_download() as download:
            tab.click("[data-figure=pdf]")
        assert "soft: a b zebra" in pypdf.PdfReader(download.value.path()).pages[0].extract_text()

        tab.set_input_files("#file", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"no"})
        settled(tab)
        assert "not an image" in tab.inner_text("#status")


@needs_chromium
def test_by_keyboard_on_a_dark_phone(site):
    with visit(*site, viewport={"width": 390, "height": 800}, color_scheme="dark") as tab:
        settled(tab)
        assert brightness(tab, "backgroundColor") < 50 < 200 < brightness(tab, "color")
        tab.focus("#text")
        tab.keyboard.type("a red\n")
        assert [words[:2] for words in settled(tab)] == [["a", "red"]] * 2
        tab.locator(".photo").first.focus()
        for key in ("ArrowRight", "ArrowRight", "ArrowDown", "Enter"):
            tab.keyboard.press(key)
        settled(tab)
        sides = [side.input_value() for side in tab.locator("#steer input").all()]
        assert sides == ["33", "33", "67", "67"]
        tab.keyboard.press("Tab")
        assert tab.locator(".detail").first.inner_text().startswith("a has")
        assert not tab.evaluate(OVERFLOWING, "main *")

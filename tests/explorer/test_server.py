import contextlib
import signal
import socket
import threading

import pytest
import requests

from captioning.explorer import server, session
from tests.support import launch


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


def test_it_refuses_strangers_and_bad_input(client, models, photo, monkeypatch):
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
    fields = [{"text": 5}, {"region": {"a": 1}}, {"region": [0, 0, 10**400, 1]}, {"other": 1}]
    names = ("map", "style", "method", "moves", "readouts", "words")
    fields += [{name: odd} for name in names for odd in ("x", [[]], 5)]
    fields += [{name: {"soft": odd}} for name in ("readouts", "words") for odd in ("sample", {}, 5)]
    fields += [{"moves": {n: [x]}} for n in models for x in (5, [0], [0, "a"], [99, 0], [0, -1])]
    for odd in ([], None, *({"photo": new} | field for field in fields)):
        assert client.post("/figure.svg", json=odd).status_code in (400, 415), odd
    assert (
        client.post("/attribute/1", json={"photo": new, "words": {"soft": [0]}}).status_code == 400
    )
    for body in (b"{", b"\xff", b"[" * 50_000):
        assert client.post("/captions", data=body, mimetype="application/json").status_code == 400
    assert client.post("/figure.jpg", json={"photo": new}).status_code == 400
    assert client.post("/captions", json={"photo": new, "text": "a \ud83d"}).status_code == 200


def test_only_a_page_opened_to_the_network_answers_to_addresses(models):
    def status(host, name):
        client = server.build_app(session.Session(models), host).test_client()
        return client.get("/", headers={"Host": name}).status_code

    assert status("127.0.0.1", "192.0.2.1:80") == status("0.0.0.0", "example.org") == 403
    assert status("0.0.0.0", "192.0.2.1:80") == status("127.0.0.1", "[::1]:80") == 200
    assert status("127.0.0.1", "[") in (400, 403)


def test_a_proxy_may_pass_on_its_own_name(cli, models):
    origin = server.checked_origin("HTTPS://Hub.Example.org:443/user/me/")
    client = server.build_app(session.Session(models), "127.0.0.1", [origin]).test_client()
    headers = {"Host": "hub.example.org", "Origin": "https://hub.example.org"}
    assert client.get("/", headers=headers).status_code == 200
    assert "such as https://" in cli("explore", origin="hub.example.org").err


def test_the_command_serves_refuses_and_stops_during_a_request(runs, cli, photo):
    def post(route, **body):
        return requests.post(address + route, **body, timeout=60)

    def keep_it_busy(key):
        with contextlib.suppress(requests.RequestException):
            while post("captions", json={"photo": key, "text": "a " * 180}).ok:
                busy.set()

    busy = threading.Event()
    with launch("explore", runs / "soft", "--port", 0) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            assert "soft attention" in requests.get(address, timeout=60).text
            chunks = [photo.read_bytes(), *[bytes(10**6)] * 45]
            assert "40 MB" in post("photos", data=iter(chunks)).json()["error"]
            key = post("photos", data=iter(chunks[:1])).json()["photo"]
            for _ in range(3):
                threading.Thread(target=keep_it_busy, args=[key]).start()
            assert busy.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("explore", runs / "soft", port=taken.getsockname()[1]).err

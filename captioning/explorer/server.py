"""The page's routes, and whom they answer."""

import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import flask
from flask import request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, make_server, select_address_family

from captioning.explorer.session import SIDE, Forgotten, Session
from captioning.inference.caption import Caption, figure
from captioning.runs.models import DEMO_FOLDER
from captioning.system.errors import CaptioningError
from captioning.viz import html

PORT = 8765
MAX_UPLOAD = 40_000_000  # bytes
PAGE, PHOTOS = Path(__file__).with_name("page"), sorted(DEMO_FOLDER.glob("photos/*.jpg"))
# All that is ever read from the disk for a browser.
SERVED = {
    path.name: path for path in (*PAGE.glob("explorer.*"), *html.PAGE.glob("shared.*"), *PHOTOS)
}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
REASONS = {413: f"That file is over the limit of {MAX_UPLOAD // 10**6} MB. Save a smaller copy."}
# Windows may have other types on record for these.
TYPES = {".js": "text/javascript", ".css": "text/css", ".jpg": "image/jpeg"}


def build_app(session: Session, host: str) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None, template_folder=PAGE)
    app.config["MAX_CONTENT_LENGTH"] = MAX_UPLOAD
    app.json.sort_keys = False  # type: ignore[attr-defined]

    @app.before_request
    def refuse_strangers() -> None:
        if not _is_ours(urlsplit(f"//{request.host}").hostname or "", host):
            flask.abort(403, "This page does not answer to that name. Use the printed address.")
        if request.origin not in (None, f"http://{request.host}"):
            flask.abort(403, "This page answers no other site.")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {"error": REASONS.get(code := error.code or 500, error.description)}, code

    @app.errorhandler(CaptioningError)
    def mistaken(error: CaptioningError) -> tuple[dict[str, Any], int]:
        return {"error": str(error)}, 410 if isinstance(error, Forgotten) else 400

    @app.get("/")
    def page() -> str:
        return flask.render_template(
            "index.html",
            models=session.models,
            photos=PHOTOS,
            limit=MAX_UPLOAD,
            refusal=REASONS[413],
        )

    @app.get("/<name>")
    def part(name: str) -> flask.Response:
        path = SERVED.get(name) or flask.abort(404)
        return flask.Response(path.read_bytes(), mimetype=TYPES[path.suffix])

    @app.post("/photos")
    def add_photo() -> dict[str, str]:
        key, photo = session.add(request.get_data())
        return {"photo": key, "picture": html.photo_uri(photo, SIDE)}

    def asked_for() -> dict[str, Caption]:
        if not isinstance(asked := request.get_json(), dict):
            flask.abort(400, "Send a JSON object.")
        steering = asked.get("text"), asked.get("region"), bool(asked.get("whole"))
        return session.captions(str(asked.get("photo")), *steering)

    @app.post("/captions")
    def captions() -> list[dict[str, Any]]:
        signs = ("text", "confidence", "unfamiliar")
        return [
            result.details() | {name: getattr(result, name) for name in signs}
            for result in asked_for().values()
        ]

    @app.post("/figure.<kind>")
    def saved_figure(kind: str) -> flask.Response:
        results = asked_for()
        with session.lock:  # matplotlib's settings are global
            return flask.Response(figure(results, kind), mimetype="application/octet-stream")

    return app


def _is_ours(name: str, host: str) -> bool:
    """Another site could point a name of its own at this machine, and then read the answers."""
    if name == host.lower() or _is_loopback(name):
        return True
    own = socket.gethostname().lower()
    return not _is_loopback(host) and (name in (own, f"{own}.local") or bool(_address(name)))


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return address.is_loopback if (address := _address(name)) else name == "localhost"


@contextmanager
def listen(session: Session, host: str, port: int | None) -> Iterator[tuple[BaseWSGIServer, str]]:
    """A server that is bound and has yet to serve, and its address."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _bound(host, port) as bound:
        server = make_server(host, 0, build_app(session, host), threaded=True, fd=bound.fileno())
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        with server:
            yield server, f"http://{f'[{name}]' if ':' in name else name}:{bound.getsockname()[1]}/"


def _bound(host: str, port: int | None) -> socket.socket:
    try:
        place = host, PORT if port is None else port
        return socket.create_server(place, family=select_address_family(*place))
    except (OSError, OverflowError) as error:
        if port is None:
            return _bound(host, 0)
        raise CaptioningError(
            f"Cannot listen on {host}, port {port} ({error}). Give another --port or --host."
        ) from error

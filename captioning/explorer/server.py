"""The explorer's web server: its routes, and the checks that keep other sites from using them."""

import importlib.util
import ipaddress
import logging
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import flask
from flask import request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, make_server, select_address_family

from captioning.data.images import SUFFIXES
from captioning.explorer.session import READOUTS, SIDE, PhotoExpired, Query, Session, readouts_of
from captioning.runs.models import DEMO_FOLDER
from captioning.system.errors import CaptioningError
from captioning.viz import figures, html
from captioning.viz.overlays import ATTRIBUTIONS

PORT = 8765
MAX_UPLOAD, MAX_QUERY = 40_000_000, 100_000  # bytes
TOO_LARGE = f"That file is over the limit of {MAX_UPLOAD // 10**6} MB. Save a smaller copy."
PAGE, PHOTOS = Path(__file__).with_name("page"), sorted(DEMO_FOLDER.glob("photos/*.jpg"))
# Given here, because the Windows registry may map these suffixes to other content types.
TYPES = {".js": "text/javascript", ".css": "text/css", ".jpg": "image/jpeg"}
# The only files that the server ever sends.
SERVED = {
    path.name: path
    for path in (*PAGE.iterdir(), *html.PAGE.glob("shared.*"), *PHOTOS)
    if path.suffix in TYPES
}
POLICY = "default-src 'self'; img-src 'self' data:; connect-src 'self' data:; frame-ancestors"
KINDS = {
    "soft": "soft attention: a blend of cells",
    "hard": "hard attention: chosen cells",
    "none": "no attention: the mean of cells",
    "random": "no attention: a random cell",
}


def build_app(session: Session, host: str, origins: Sequence[str] = ()) -> flask.Flask:
    """Returns the Flask app. `origins` are the addresses of proxies that may serve the page."""
    app = flask.Flask(__name__, static_folder=None, template_folder=PAGE)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    _guard(app, host, origins)

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {"error": error.description}, error.code or 500

    @app.errorhandler(CaptioningError)
    def mistaken(error: CaptioningError) -> tuple[dict[str, Any], int]:
        return {"error": str(error)}, 410 if isinstance(error, PhotoExpired) else 400

    @app.get("/")
    def page() -> str:
        unreadable = set() if importlib.util.find_spec("pillow_heif") else {".heic", ".heif"}
        return flask.render_template(
            "index.html",
            models=session.models,
            kinds=KINDS,
            readouts=READOUTS,
            readouts_of=readouts_of,
            methods=ATTRIBUTIONS,
            photos=PHOTOS,
            look=html.LOOK,
            upload={
                "accept": sorted(SUFFIXES - unreadable),
                "limit": MAX_UPLOAD,
                "error": TOO_LARGE,
            },
        )

    @app.get("/<name>")
    def part(name: str) -> flask.Response:
        path = SERVED.get(name) or flask.abort(404)
        return flask.Response(path.read_bytes(), mimetype=TYPES[path.suffix])

    @app.post("/photos")
    def add_photo() -> dict[str, str]:
        content = _body(MAX_UPLOAD, TOO_LARGE)
        with session.lock:
            key, photo = session.add(content)
        return {"photo": key, "picture": html.photo_uri(photo, SIDE)}

    @app.post("/captions")
    def captions() -> list[dict[str, Any]]:
        query = _query()
        with session.lock:
            return [answer.as_json() for answer in session.answer(query)]

    @app.post("/attribute/<job>")
    def attribute(job: str) -> list[dict[str, Any]]:
        query = _query()
        with session.lock:
            answers = session.answer(query)
            for answer in answers:
                session.attribute(answer, job)
            return [answer.as_json() for answer in answers]

    @app.post("/cancel/<job>")
    def cancel(job: str) -> str:
        session.cancelled.append(job)
        return ""

    @app.post("/figure.<kind>")
    def saved_figure(kind: str) -> flask.Response:
        query = _query()
        with session.lock:  # also for matplotlib, whose settings are global
            rows = [row for answer in session.answer(query) for row in answer.figure_rows()]
            content = figures.render_figure(rows, kind)
        return flask.Response(content, mimetype="application/octet-stream")

    return app


def _body(limit: int, refusal: str) -> bytes:
    """Returns the request's body, or answers with `refusal` if it has over `limit` bytes.

    A body sent in chunks states no length, and werkzeug silently cuts it at its own limit. So that
    limit is set one byte higher, and the length is checked after reading too.
    """
    request.max_content_length = limit + 1
    if (request.content_length or 0) > limit:
        flask.abort(413, refusal)
    content = request.get_data()
    if len(content) > limit:
        flask.abort(413, refusal)
    return content


def _query() -> Query:
    _body(MAX_QUERY, f"A request may have {MAX_QUERY:,} bytes at most.")
    try:
        return Query(**request.get_json())
    except (TypeError, RecursionError):
        flask.abort(400, f"Send a JSON object, with any of: {', '.join(Query.__annotations__)}.")


def checked_origin(address: str) -> str:
    """Returns the origin as a browser writes it: in lower case, with no path or default port."""
    try:
        url = urlsplit(address.lower())
        default = {"http": 80, "https": 443}.get(url.scheme)
        if url.hostname and default:
            return f"{url.scheme}://{url.netloc.removesuffix(f':{default}')}"
    except ValueError:
        pass
    raise CaptioningError(
        f"--origin cannot be {address!r}. Give the start of the address in your browser, such as "
        "https://gateway.example.org."
    )


def _guard(app: flask.Flask, host: str, origins: Sequence[str]) -> None:
    """Makes `app` answer only its own page, opened directly or through one of `origins`."""
    proxies = {urlsplit(origin).hostname for origin in origins}
    remedy = "If it is a proxy of yours, start `captioning explore` with --origin"

    @app.before_request
    def refuse_strangers() -> None:
        name = re.sub(r":\d+$", "", request.host.lower()).strip("[]")
        if name not in proxies and not _is_ours(name, host):
            flask.abort(403, f"This page does not answer to {name}. {remedy} https://{name}")
        if request.origin not in (None, f"http://{request.host}", *origins):
            flask.abort(403, f"This page answers no other site. {remedy} {request.origin}")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = " ".join([POLICY, *(origins or ["'none'"])])
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-cache"
        return response


def _is_ours(name: str, host: str) -> bool:
    """Whether a request's Host header names this machine.

    Without this check, another site could point its own name at this machine and read the
    answers, which is known as DNS rebinding.
    """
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
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


@contextmanager
def listen(
    session: Session, host: str, port: int | None, origins: Sequence[str] = ()
) -> Iterator[tuple[BaseWSGIServer, str]]:
    """Yields a server that is bound to its port but not yet serving, and the page's address."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _bound(host, port) as bound:
        app = build_app(session, host, origins)
        server = make_server(host, 0, app, threaded=True, fd=bound.fileno())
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

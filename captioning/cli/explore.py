"""`captioning explore`."""

import os
import sys
import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from tyro.conf import Positional, arg

from captioning.cli.flags import Opening, parse
from captioning.system.console import log, say


@dataclass(frozen=True, kw_only=True)
class ExploreFlags(Opening):
    """Open a local web page that captions a photograph with several models, side by side.

    You can see where each model looked for each word, limit the models to a region of the
    photograph, or give them the first words of the caption.
    """

    models: Positional[list[str]] = field(default_factory=list)
    """Run folders, model files, demo-best or hf://owner/name. By default, the two small demos."""
    port: Annotated[
        int | None,
        arg(
            help="The port to listen on. The default is 8765, or a free port if that is taken. 0 "
            "picks any free port."
        ),
    ] = None
    host: str = "127.0.0.1"
    """The address to listen on. With 0.0.0.0, whoever can reach this machine can use the page."""
    origin: list[str] = field(default_factory=list)
    """The address of a proxy that the page is opened through, such as https://hub.example.org."""


def run_explore(arguments: Sequence[str]) -> None:
    flags = parse(ExploreFlags, "explore", arguments)
    log.info("Loading the models.")
    from captioning.explorer.server import checked_origin, listen
    from captioning.explorer.session import Session
    from captioning.runs.models import SMALL_DEMOS, labels

    origins = list(map(checked_origin, flags.origin))
    names = list(dict.fromkeys(flags.models or SMALL_DEMOS))
    session = Session(dict(zip(labels(names), map(flags.open, names), strict=True)))
    with listen(session, flags.host, flags.port, origins) as (server, address):
        say(address)
        sys.stdout.flush()
        log.info("Ctrl-C stops the page.")
        if sys.stdout.isatty():
            webbrowser.open(address)
        server.serve_forever()  # until Ctrl-C
    # Python aborts if it shuts down while another thread is inside torch. Taking the lock keeps
    # new requests out. If a request holds it, exit at once: that request has nothing to save.
    if not session.lock.acquire(blocking=False):
        os._exit(0)

"""Progress and warnings, on standard error and from rank 0 alone."""

import logging
import multiprocessing
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("captioning")


# What would steer a terminal, reorder a line, or fail to encode.
_CONTROL_CHARACTERS = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: object) -> str:
    """With each control character spelt out, as in \\x1b. Line breaks and tabs stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def as_markdown(text: str) -> str:
    """On one line, and with no markup of its own."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))


def say(text: object, aside: bool = False) -> None:
    """Print a result, or an `aside` on standard error. Any of it may be from a user's file."""
    print(printable(text), file=sys.stderr if aside else sys.stdout)


def quoted(word: object) -> str:
    """For a command that is suggested to the user, in the way of this system's shell."""
    if sys.platform == "win32":
        plain = re.fullmatch(r"[\w.:/\\-]+", str(word))
        return str(word) if plain else f'"{word}"'
    return shlex.quote(str(word))


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


@contextmanager
def reporting(always: bool = False) -> Iterator[None]:
    """Show the log while a public function runs, unless the program has set up logging itself."""
    handler, level = _TqdmHandler(), log.level
    if always or not log.hasHandlers():
        log.addHandler(handler)
        log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        if handler in log.handlers:
            log.removeHandler(handler)
            log.setLevel(level)


@contextmanager
def waiting(title: str) -> Iterator[None]:
    """For work that cannot count its steps: says what it is, and keeps a clock running."""
    log.info("%s.", title)
    done = threading.Event()
    with progress(range(0), title, "", bar_format="  {elapsed}", miniters=0) as clock:

        def tick() -> None:
            while not done.wait(1):
                clock.update(0)

        (ticker := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            ticker.join()


def progress(
    items: Iterable[T], title: str, unit: str, delay: float = 1, **options: Any
) -> "tqdm[T]":
    """A bar with the time left. It is redrawn rarely where standard error is a file."""
    return tqdm(
        items,
        desc=title,
        unit=unit,
        leave=False,
        dynamic_ncols=True,
        delay=delay,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        maxinterval=60,
        disable=os.environ.get("RANK", "0") != "0"
        or not log.isEnabledFor(logging.INFO)
        or multiprocessing.parent_process() is not None,  # runs side by side share one terminal
        **options,
    )

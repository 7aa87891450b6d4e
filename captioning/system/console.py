"""Prints results, progress and warnings.

Progress and warnings go to standard error. Under torchrun, only rank 0 shows them.
"""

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


# Characters that would control a terminal, reverse the direction of text, or fail to encode.
_CONTROL_CHARACTERS = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: object) -> str:
    """Returns `text` with control characters escaped, as in \\x1b. Line breaks and tabs stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def as_markdown(text: str) -> str:
    """Returns `text` on one line, escaped so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))


def say(text: object, aside: bool = False) -> None:
    """Prints a result, or an `aside` on standard error.

    Control characters are escaped, because the text may come from a user's file.
    """
    print(printable(text), file=sys.stderr if aside else sys.stdout)


def quoted(word: object) -> str:
    """Quotes `word` for this system's shell, for use in a command that we suggest to the user."""
    if sys.platform == "win32":
        plain = re.fullmatch(r"[\w.:/\\-]+", str(word))
        return str(word) if plain else f'"{word}"'
    return shlex.quote(str(word))


class _TqdmHandler(logging.Handler):
    """Writes log messages without breaking up a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


@contextmanager
def reporting(always: bool = False) -> Iterator[None]:
    """Shows our log messages during the block.

    If the calling program has set up logging itself, they are left to it, unless `always` is set.
    """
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
    """Shows `title` and the elapsed time, for work that has no steps to count."""
    log.info("%s.", title)
    done = threading.Event()
    with progress(range(0), title, "", bar_format="  {elapsed}", miniters=0) as clock:

        def tick() -> None:
            while not done.wait(1):
                clock.update(0)

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()


def progress(
    items: Iterable[T], title: str, unit: str, delay: float = 1, **options: Any
) -> "tqdm[T]":
    """Wraps `items` in a progress bar. If standard error is a file, the bar is redrawn rarely."""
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
        or multiprocessing.parent_process() is not None,  # parallel runs would garble one terminal
        **options,
    )

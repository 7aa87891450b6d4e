"""Progress and warnings, on standard error and from rank 0 alone."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("captioning")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def reporting(always: bool = False) -> Iterator[None]:
    """Show the log while a public function runs, unless the program has set up logging itself."""
    handler, level = _AboveBars(), log.level
    if always or not log.hasHandlers():
        log.addHandler(handler)
        log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        if handler in log.handlers:
            log.removeHandler(handler)
            log.setLevel(level)


def progress(items: Iterable[T], title: str, unit: str, **options: Any) -> "tqdm[T]":
    """A bar with the time left. It is redrawn rarely where standard error is a file."""
    return tqdm(
        items,
        desc=title,
        unit=unit,
        leave=False,
        dynamic_ncols=True,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        disable=os.environ.get("RANK", "0") != "0"
        or not log.isEnabledFor(logging.INFO)
        or multiprocessing.parent_process() is not None,  # runs side by side share one terminal
        **options,
    )

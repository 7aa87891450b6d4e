"""Progress and warnings, on standard error and from rank 0 alone."""

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("captioning")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log.addHandler(_AboveBars())
log.setLevel(logging.INFO)
log.propagate = False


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
        disable=os.environ.get("RANK", "0") != "0" or not log.isEnabledFor(logging.INFO),
        **options,
    )

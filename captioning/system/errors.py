"""`CaptioningError`, which a user's mistake raises, and helpers for writing its messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class CaptioningError(Exception):
    """Something the user can put right. The message names the file, the cause and the remedy."""


def one_line(error: Exception, limit: int = 600) -> str:
    """Returns a library's whole error message on one line, to be quoted in one of ours.

    The first line alone would often miss the cause.
    """
    return " ".join(str(error).split())[:limit]


# When a CPU runs out of memory, torch raises a plain RuntimeError. Its wording depends on which
# underlying library asked for the memory.
_OUT_OF_MEMORY = re.compile(
    "allocate memory|out of memory|not enough memory|bad_alloc|start new thread|create a primitive"
)


@contextmanager
def needing_memory(remedy: str) -> Iterator[None]:
    """Turns running out of memory in the block into a CaptioningError that gives `remedy`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise CaptioningError(f"Memory ran out. {remedy}") from None
        raise

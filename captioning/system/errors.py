"""The error that a user's mistake raises, and running out of memory as such an error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class CaptioningError(Exception):
    """Something the user can put right. The message names the file, the cause and the remedy."""


def one_line(error: Exception, limit: int = 600) -> str:
    """A library's message, to quote in ours. Its cause is often not on its first line."""
    return " ".join(str(error).split())[:limit]


# torch raises a plain RuntimeError on a CPU, in the words of whichever library asked.
_OUT_OF_MEMORY = re.compile(
    "allocate memory|out of memory|not enough memory|bad_alloc|start new thread|create a primitive"
)


@contextmanager
def needing_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise CaptioningError(f"Memory ran out. {remedy}") from None
        raise

"""Holding Ctrl-C and SIGTERM back while the model is half updated."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Yield the list of signals that have come. The first is passed on when the block ends."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # only it gets signals
        yield received
        return
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])

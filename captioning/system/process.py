"""Process-wide set-up, signals, worker threads and worker processes.

Only the command changes its process.
"""

import atexit
import ctypes
import gc
import multiprocessing
import pickle
import platform
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import wait
from types import FrameType
from typing import Any, TypeVar


class Terminated(KeyboardInterrupt):
    """SIGTERM, which takes the same way out as Ctrl-C."""


def terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated


def tune() -> None:
    """Spend less time on collecting garbage and on allocating memory."""
    gc.set_threshold(100_000)  # importing torch makes a million objects, and none is garbage
    atexit.register(gc.freeze)  # nor need they be looked through on the way out
    # glibc hands each large tensor back to the system, and the next step faults it in again.
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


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
        if signal.getsignal(number) != signal.SIG_IGN  # it would hide a later one that counts
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


class Worker:
    """A process that gets SIGTERM when its parent stops it, or dies in any way.

    It watches a pipe for that, since a killed parent sends no signal, and on Windows a signal from
    another process runs no handler.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        context = multiprocessing.get_context("spawn")
        watched, self._pipe = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(pickle.dumps(work), watched))
        self._process.start()
        watched.close()
        self.sentinel = self._process.sentinel

    def stop(self) -> None:
        self._pipe.close()

    def join(self) -> int | None:
        """Waits for the end, and returns the exit code."""
        self._process.join()
        self._pipe.close()
        return self._process.exitcode


def _serve(work: bytes, pipe: Any) -> None:
    """`work` comes pickled, so that the watch has begun before its slow imports do."""

    def watch() -> None:
        wait([pipe])
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which passes it on
    threading.Thread(target=watch, daemon=True).start()
    tune()
    pickle.loads(work)()


T = TypeVar("T")
R = TypeVar("R")


def in_chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def prefetch(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map` on threads, with only a few results waiting at any time."""
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

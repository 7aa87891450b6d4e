"""Process-wide set-up, signals, worker threads and worker processes.

Only the command and its workers call `tune`. The Python API leaves its caller's process as it is.
"""

import atexit
import ctypes
import gc
import multiprocessing
import os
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

OPENMP_WAITING = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that it is handled in the same way as Ctrl-C."""


def terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated


def shorten_spinning() -> None:
    """Makes OpenMP's idle threads sleep soon, unless the user has chosen how they should wait.

    By default they spin for milliseconds between operations. If other programs share the cores,
    that keeps out the very thread that they are waiting for, and a step takes many times as long.
    Call this before torch is imported, since OpenMP reads its settings as it is loaded.
    """
    if not os.environ.keys() & OPENMP_WAITING:
        # Linux's runtime can still spin for some microseconds, which bridges most gaps between
        # operations. Waking a thread for each would lose nearly all the gain of a second core.
        os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "500"}


def tune() -> None:
    """Makes this process waste less time on idle threads, garbage and allocating memory."""
    shorten_spinning()
    gc.set_threshold(100_000)  # importing torch makes a million objects, and none is garbage
    atexit.register(gc.freeze)  # skip the collection of those objects at exit too
    # By default, glibc returns each large tensor's memory to the system when it is freed, and the
    # next training step pays page faults to get it back. Make glibc keep that memory.
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Delays Ctrl-C and SIGTERM until the block ends, and then raises the first that came.

    It yields the list of signals received so far, so that the block can choose to finish early.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # no other gets signals
        yield received
        return
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        # An ignored signal stays ignored. If it came first, it would hide one that matters.
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


class Worker:
    """A child process that gets SIGTERM when its parent calls `stop`, or when its parent dies.

    The child waits for a pipe from the parent to close, and then signals itself. A direct signal
    would not do: a killed parent sends none, and on Windows one from outside runs no handler.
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
        """Waits for the process to end, and returns the exit code."""
        self._process.join()
        self._pipe.close()
        return self._process.exitcode


def _serve(work: bytes, pipe: Any) -> None:
    """Runs in the child. `work` is unpickled last, so the pipe is watched during slow imports."""

    def watch() -> None:
        wait([pipe])
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which passes it on
    threading.Thread(target=watch, daemon=True).start()
    tune()
    pickle.loads(work)()


T = TypeVar("T")
R = TypeVar("R")


def reading_threads() -> int:
    """How many threads should decode pictures: one for each core that this process may use.

    A cluster or a container may allow fewer cores than the machine has, and torchrun's processes
    share them. The limit bounds the decoded pictures that wait in memory.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 2), 32)


def in_chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def prefetch(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, but on threads. It works only a few items ahead, which bounds the memory."""
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

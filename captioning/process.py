"""How a process of our own is set up. Calls from Python leave their process as it is."""

import atexit
import ctypes
import gc
import platform
import sys
from types import FrameType


class Terminated(KeyboardInterrupt):
    """SIGTERM, which takes the same way out as Ctrl-C."""


def terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated


def tune() -> None:
    gc.set_threshold(100_000)  # importing torch makes a million objects, and none is garbage
    atexit.register(gc.freeze)  # nor need they be looked through on the way out
    keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and the next step faults it in again."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)

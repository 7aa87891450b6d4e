"""How the benchmark times things, and finds the machine's limit."""

import os
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from captioning.system.devices import Precision
from captioning.system.process import OPENMP_WAITING

Work = Callable[[int], object]  # takes the round's number


def interleaved(sides: Mapping[str, Work], rounds: int, device: torch.device) -> dict[str, float]:
    """Each side's median seconds. They take turns, in a shuffled order, under the same load."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(list(sides), len(sides)):
            times[name].append(seconds(partial(sides[name], number), device))
    return {name: statistics.median(series[1:]) for name, series in times.items()}


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def matmul_rate(device: torch.device, precision: Precision) -> float:
    """The best operations per second of several shapes and layouts."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    scale = 4 if device.type == "cuda" else 1
    best = 0.0
    for shape in ((1536, 1536, 1536), (1024, 1024, 1024), (920, 9490, 512), (784, 2048, 512)):
        m, k, n = (scale * size for size in shape)
        a, b = (torch.randn(s, dtype=dtype, device=device) for s in ((m, k), (n, k)))
        for layout in (b.T, b.T.contiguous()):
            best = max(best, 2 * m * k * n / seconds(partial(torch.mm, a, layout), device))
    return best


def speed_up(took: Mapping[str, float], images: int) -> dict[str, float]:
    """Prints each side's rate. Returns how many times as fast as the first side each is."""
    baseline = next(iter(took.values()))
    for side, taken in took.items():
        print(f"  {side:<9}{images / taken:8.1f} images/s, {baseline / taken:.2f}x")
    return {side: baseline / taken for side, taken in took.items()}


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of resident memory


def command_cost(arguments: list[str], environment: Mapping[str, str]) -> Cost:
    """Runs `captioning` in a new process, from start to exit, with its own OpenMP policy."""
    command = [sys.executable, "-P", "-m", "captioning", *arguments]  # -P: not the working folder's
    inherited = {name: x for name, x in os.environ.items() if name not in OPENMP_WAITING}
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            command, stdout=output, stderr=output, env={**inherited, **environment}
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{output.read().decode()[-2000:]}")
    kilobytes = usage.ru_maxrss / (1000 if sys.platform == "darwin" else 1)
    return Cost(round(time.perf_counter() - start, 1), round(kilobytes / 1000))


def processor() -> str:
    about = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", about.read_text()) if about.exists() else None
    name = found[1] if found else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"

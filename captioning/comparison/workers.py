"""Runs side by side, each in a process of its own.

A step's products are too small to keep many threads busy, so two runs on a core each finish
sooner than one after the other on both.
"""

import logging
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import torch

from captioning import process
from captioning.comparison.jobs import Job
from captioning.console import log, reporting
from captioning.devices import choose_device
from captioning.errors import CaptioningError
from captioning.training.pipeline import encode, train

MOST = 4  # unless asked for: each needs a gigabyte or two


def how_many(jobs: Sequence[Job], asked: int | None) -> int:
    if "WORLD_SIZE" in os.environ:  # torchrun has already shared the cores out
        return 1
    on_cpu = all(choose_device(name).type == "cpu" for name in {job.config.device for job in jobs})
    return min(asked or (min(torch.get_num_threads(), MOST) if on_cpu else 1), len(jobs))


def train_all(jobs: Sequence[Job], count: int) -> Generator[Job, None, None]:
    """Yields each job as it ends. Closing the generator stops the others, which save first."""
    encode([job.config for job in jobs])  # once, on all the cores
    waiting, share = deque(jobs), max(torch.get_num_threads() // count, 1)
    running: dict[int, tuple[BaseProcess, Job]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < count:
                job = waiting.popleft()
                log.info("Run %d of %d: %s", len(jobs) - len(waiting), len(jobs), job.run.folder)
                # A run goes on bit for bit only with the threads that it began with.
                threads = job.run.provenance()["threads"] if job.state == "to resume" else share
                context = multiprocessing.get_context("spawn")
                (child := context.Process(target=_work, args=(job, threads))).start()
                running[child.sentinel] = child, job
            ended = wait(list(running))[0]
            worker, job = running.pop(next(key for key in running if key == ended))
            worker.join()
            if worker.exitcode:
                raise CaptioningError(
                    f"{job.run.folder} did not finish (exit code {worker.exitcode}). If no cause "
                    "is given above, memory may have run out: try --jobs 1."
                )
            yield job
    finally:
        for worker, _ in running.values():
            worker.terminate()
        for worker, _ in running.values():
            worker.join()


def _work(job: Job, threads: int) -> None:
    def signed(record: logging.LogRecord) -> bool:
        record.msg, record.args = f"[{job.arm}, seed {job.config.seed}] {record.getMessage()}", ()
        return True

    process.tune()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on, once, as SIGTERM
    signal.signal(signal.SIGTERM, process.terminate)
    torch.set_num_threads(threads)
    log.addFilter(signed)
    try:
        with reporting(always=True):
            train(job.config)
    except (CaptioningError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGTERM)

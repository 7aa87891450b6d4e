"""Training a comparison's runs, in turn or in worker processes, and reporting on them."""

import functools
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from captioning.comparison import findings
from captioning.comparison.jobs import Job, what_is_left
from captioning.comparison.report import report
from captioning.runs import naming
from captioning.system import process
from captioning.system.console import log, reporting
from captioning.system.devices import choose_device
from captioning.system.errors import CaptioningError
from captioning.training.pipeline import encode, train
from captioning.training.planning import resolve
from captioning.training.tracking import WandbRun


class Stopped(Exception):
    """A comparison ended early. `study` is of the runs that had finished."""

    def __init__(self, study: dict[str, Any], cause: BaseException) -> None:
        self.study, self.cause = study, cause


def page_of(jobs: Sequence[Job]) -> Path:
    data = naming.source_name(resolve(jobs[0].config))
    return jobs[0].run.folder.with_name(f"{data}-compare.html")


def compare(
    jobs: Sequence[Job], side_by_side: int | None, baseline: str | None = None
) -> dict[str, Any]:
    """Train what is missing. Returns the numbers of the report."""
    page, waiting = page_of(jobs), [job for job in jobs if not job.run.finished]
    os.environ.setdefault("WANDB_RUN_GROUP", page.stem)
    done: list[Job] = []
    try:
        for job in jobs:
            if job not in waiting:
                train(job.config)  # on a finished run, this only checks its settings and data
                done.append(job)
        count = how_many(waiting, side_by_side)
        with closing(train_all(waiting, count) if count > 1 else _in_turn(waiting)) as ends:
            for job in ends:
                done.append(job)
                left = {other.config.seed for other in jobs if other not in done}
                if left and job.config.seed not in left:
                    _conclude(sorted(done, key=jobs.index), page, baseline)  # in case it is killed
                    log.info(what_is_left(jobs))
    except (KeyboardInterrupt, CaptioningError) as cause:
        if done:
            raise Stopped(_conclude(done, page, baseline), cause) from cause
        raise
    study = _conclude(jobs, page, baseline)
    wandb_run = WandbRun(
        resolve(jobs[0].config).wandb, page.parent, name=page.stem, job_type="summary"
    )
    wandb_run.log_table("scores", *findings.tables(study)["scores"])
    wandb_run.close()
    return study


def _in_turn(jobs: Sequence[Job]) -> Generator[Job, None, None]:
    for number, job in enumerate(jobs, 1):
        log.info("\nRun %d of %d: %s", number, len(jobs), job.run.folder)
        train(job.config)
        yield job


def _conclude(jobs: Sequence[Job], page: Path, baseline: str | None) -> dict[str, Any]:
    names = {str(job.run.folder): job.arm for job in jobs}
    return report(
        list(names), page, names=names, baseline=baseline if baseline in names.values() else None
    )


MOST = 4  # unless asked for: each needs a gigabyte or two


def how_many(jobs: Sequence[Job], asked: int | None) -> int:
    if "WORLD_SIZE" in os.environ:  # torchrun has already shared the cores out
        return 1
    on_cpu = all(
        choose_device(name).type == "cpu" for name in {resolve(job.config).device for job in jobs}
    )
    return min(asked or (min(torch.get_num_threads(), MOST) if on_cpu else 1), len(jobs))


def train_all(jobs: Sequence[Job], count: int) -> Generator[Job, None, None]:
    """Yields each job as it ends. Closing the generator stops the others, which save first."""
    encode([job.config for job in jobs])  # once, on all the cores
    waiting, share = deque(jobs), max(torch.get_num_threads() // count, 1)
    running: dict[int, tuple[process.Worker, Job]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < count:
                job = waiting.popleft()
                log.info("Run %d of %d: %s", len(jobs) - len(waiting), len(jobs), job.run.folder)
                # A run goes on bit for bit only with the threads that it began with.
                threads = job.run.provenance()["threads"] if job.state == "to resume" else share
                child = process.Worker(functools.partial(_work, job, threads))
                running[child.sentinel] = child, job
            ended = wait(list(running))[0]
            worker, job = running.pop(next(key for key in running if key == ended))
            if code := worker.join():
                raise CaptioningError(
                    f"{job.run.folder} did not finish (exit code {code}). If no cause "
                    "is given above, memory may have run out: try --jobs 1."
                )
            yield job
    finally:
        for worker, _ in running.values():
            worker.stop()
        for worker, _ in running.values():
            worker.join()


def _work(job: Job, threads: int) -> None:
    def signed(record: logging.LogRecord) -> bool:
        record.msg, record.args = f"[{job.arm}, seed {job.config.seed}] {record.getMessage()}", ()
        return True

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

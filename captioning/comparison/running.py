"""Trains a comparison's runs, one by one or in worker processes, and reports on them."""

import functools
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from multiprocessing.connection import wait
from typing import Any

import torch

from captioning.comparison import findings
from captioning.comparison.finished import ReportSplit
from captioning.comparison.folders import comparison_page, files_folder, remember_runs
from captioning.comparison.jobs import Job, what_is_left
from captioning.comparison.report import report
from captioning.runs import naming
from captioning.system import outputs, process
from captioning.system.console import log, reporting, say
from captioning.system.devices import choose_device
from captioning.system.errors import CaptioningError
from captioning.training.pipeline import encode, train
from captioning.training.planning import resolve
from captioning.training.tracking import WandbRun

MAX_DEFAULT_JOBS = 4  # runs at a time without --jobs; each needs a gigabyte or two


def compare(
    jobs: Sequence[Job],
    side_by_side: int | None,
    baseline: str | None = None,
    split: ReportSplit = "test",
) -> None:
    """Trains the unfinished jobs, `side_by_side` at a time, and writes the report on `split`.

    If it is stopped, or a run fails, it still reports on the runs that have finished.
    """
    settings, waiting = resolve(jobs[0].config), [job for job in jobs if not job.run.finished]
    page = comparison_page(jobs[0].run.folder.parent, naming.source_name(settings))
    outputs.refuse_foreign(page)  # now, and not after the training
    os.environ.setdefault("WANDB_RUN_GROUP", page.stem)
    remember_runs(page, [job.entry for job in jobs])
    done: list[Job] = []

    def write_report() -> dict[str, Any]:
        names = {str(job.run.folder): job.arm for job in jobs if job in done}
        against = baseline if baseline in names.values() else None
        # The user named every plug-in of these runs, and training has already imported them.
        return report(list(names), page, names=names, baseline=against, split=split, trust=True)

    try:
        for job in jobs:
            if job not in waiting:
                train(job.config)  # on a finished run, this only checks its settings and data
                done.append(job)
        count = _how_many(waiting, side_by_side)
        with closing(_side_by_side(waiting, count) if count > 1 else _in_turn(waiting)) as ends:
            for job in ends:
                done.append(job)
                seeds_left = {other.config.seed for other in jobs if other not in done}
                if seeds_left and job.config.seed not in seeds_left:
                    write_report()  # after each seed, so that even a killed study leaves a report
                    log.info(what_is_left(jobs))
    except (KeyboardInterrupt, CaptioningError):
        if done:
            say(f"{write_report()['text']}\n\nReport of the finished runs: {page}")
        raise
    study = write_report()
    say(f"{study['text']}\n\nReport: {page}")
    say(f"Tables, plots and overlays: {files_folder(page)}")
    wandb_run = WandbRun(settings.wandb, page.parent, name=page.stem, job_type="summary")
    wandb_run.log_table("scores", *findings.tables(study)["scores"])
    wandb_run.close()


def _in_turn(jobs: Sequence[Job]) -> Generator[Job, None, None]:
    for number, job in enumerate(jobs, 1):
        log.info("\nRun %d of %d: %s", number, len(jobs), job.run.folder)
        train(job.config)
        yield job


def _how_many(jobs: Sequence[Job], asked: int | None) -> int:
    """Returns how many runs to train at a time."""
    if "WORLD_SIZE" in os.environ:  # torchrun has already divided the cores among its processes
        return 1
    on_cpu = all(choose_device(resolve(job.config).device).type == "cpu" for job in jobs)
    return min(
        asked or (min(torch.get_num_threads(), MAX_DEFAULT_JOBS) if on_cpu else 1), len(jobs)
    )


def _side_by_side(jobs: Sequence[Job], count: int) -> Generator[Job, None, None]:
    """Trains `count` jobs at a time in worker processes, and yields each job as it ends.

    Closing the generator stops the workers, which save a checkpoint first.
    """
    encode([job.config for job in jobs])  # fill the feature cache once, on all the cores
    waiting, share = deque(jobs), max(torch.get_num_threads() // count, 1)
    running: dict[int, tuple[process.Worker, Job]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < count:
                job = waiting.popleft()
                log.info("Run %d of %d: %s", len(jobs) - len(waiting), len(jobs), job.run.folder)
                # A resumed run is bit-identical to an unbroken one only with as many threads.
                threads = job.run.provenance()["threads"] if job.state == "to resume" else share
                child = process.Worker(functools.partial(_work, job, threads))
                running[child.sentinel] = child, job
            ended = wait(list(running))[0]
            worker, job = running.pop(next(key for key in running if key == ended))
            code = worker.join()
            if code:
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
    """Trains one job in a worker process. Its log lines start with its arm and seed."""

    def prefixed(record: logging.LogRecord) -> bool:
        record.msg, record.args = f"[{job.arm}, seed {job.config.seed}] {record.getMessage()}", ()
        return True

    signal.signal(signal.SIGTERM, process.terminate)
    torch.set_num_threads(threads)
    log.addFilter(prefixed)
    try:
        with reporting(always=True):
            train(job.config)
    except (CaptioningError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGTERM)

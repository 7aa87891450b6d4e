"""Training a comparison's runs, and reporting on them."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from captioning.comparison import findings, workers
from captioning.comparison.jobs import Job
from captioning.comparison.report import report
from captioning.console import log
from captioning.errors import CaptioningError
from captioning.runs import naming
from captioning.training.mirror import Mirror
from captioning.training.pipeline import train


class Stopped(Exception):
    """A comparison ended early. `study` is of the runs that had finished."""

    def __init__(self, study: dict[str, Any], cause: BaseException) -> None:
        self.study, self.cause = study, cause


def page_of(jobs: Sequence[Job]) -> Path:
    return jobs[0].run.folder.with_name(f"{naming.data_name(jobs[0].config.data)}-compare.html")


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
        count = workers.how_many(waiting, side_by_side)
        with closing(workers.train_all(waiting, count) if count > 1 else _in_turn(waiting)) as ends:
            for job in ends:
                done.append(job)
                left = {other.config.seed for other in jobs if other not in done}
                if left and job.config.seed not in left:
                    _conclude(done, page, baseline)  # so that even a killed study leaves a report
    except (KeyboardInterrupt, CaptioningError) as cause:
        if done:
            raise Stopped(_conclude(done, page, baseline), cause) from cause
        raise
    study = _conclude(jobs, page, baseline)
    mirror = Mirror(jobs[0].config.wandb, page.parent, name=page.stem, job_type="summary")
    mirror.log_table("scores", *findings.scores(study, plain=False))
    mirror.close()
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

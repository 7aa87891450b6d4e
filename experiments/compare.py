"""`make compare`: soft against hard, with controls, seeds and subset sizes, in one report."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from captioning.cli import guarded
from captioning.cli.train import config_from
from captioning.comparison import findings
from captioning.comparison.report import report
from captioning.comparison.study import ORDER
from captioning.config import Config
from captioning.console import log
from captioning.data.sources import load_dataset
from captioning.errors import CaptioningError
from captioning.run import Run
from captioning.training import naming
from captioning.training.pipeline import train
from captioning.training.tracking import Mirror
from experiments.forecast import minutes_left


@dataclass(frozen=True)
class Flags:
    """Train what is missing, seed by seed, and report on it all.

    Any other flag of `captioning train`, such as --data or --epochs, goes to every run.
    """

    seeds: list[int] = field(default_factory=lambda: [1])
    """How many seeds, counted from 0; or, if several numbers are given, the seeds themselves."""
    sizes: list[int] = field(default_factory=list)
    """Numbers of training images; else all of them. Each subset lies inside the larger ones."""
    arms: list[str] = field(default_factory=lambda: list(ORDER))
    """Which of the built-in arms to train."""
    arm: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """A variant of your own, as NAME="flags", such as dot="hard --score dot". May be repeated."""
    out: Path = Path("runs")
    """The folder for the runs and the report."""
    dry_run: bool = False
    """Only list the runs, and say how long they would take."""


class Job(NamedTuple):
    arm: str
    config: Config
    run: Run


def arm_flags(flags: Flags) -> dict[str, list[str]]:
    """Each arm's flags, its kind of attention first."""
    if unknown := set(flags.arms) - set(ORDER):
        raise CaptioningError(f"--arms has no {min(unknown)!r}. Choose from: {', '.join(ORDER)}.")
    arms = {name: [name] for name in flags.arms}
    for variant in flags.arm:
        name, _, text = variant.partition("=")
        try:
            words = shlex.split(text)
        except ValueError:
            words = []
        if not name or not words or name in (*arms, *ORDER):
            raise CaptioningError(
                f'--arm {variant} needs a new name and flags, as in dot="hard --score dot".'
            )
        arms[name] = words if words[0] in ORDER else ["soft", *words]
    return arms


def plan(flags: Flags, common: Sequence[str]) -> list[Job]:
    """Every run, checked before any starts. All arms of a seed come before the next seed."""
    seeds = flags.seeds if len(flags.seeds) > 1 else range(sum(flags.seeds))
    arms = {
        name: config_from([kind, *common, *own]) for name, (kind, *own) in arm_flags(flags).items()
    }
    if not seeds or not arms:
        raise CaptioningError("There is nothing to train. Give --seeds 1 or more, and an arm.")
    first = next(iter(arms.values()))
    dataset = load_dataset(first)
    whole = len(dataset.split("train"))
    dataset.keep("train", max(flags.sizes, default=whole), "--sizes")
    jobs: dict[Path, Job] = {}
    for seed in dict.fromkeys(seeds):
        for size in sorted(set(flags.sizes)) or [first.train_images or whole]:
            for name, arm in arms.items():
                config = replace(
                    arm, seed=arm.seed + seed, train_images=None if size == whole else size
                )
                if (folder := flags.out / naming.default_folder(config).name) in jobs:
                    raise CaptioningError(
                        f"The arms {name} and {jobs[folder].arm} are the same. Leave one out."
                    )
                jobs[folder] = Job(name, replace(config, out=str(folder)), Run(folder))
    return list(jobs.values())


def conclude(jobs: Sequence[Job], page: Path) -> dict[str, Any]:
    names = {str(job.run.folder): job.arm for job in jobs if job.run.finished}
    return report(list(names), page, names=names)


def main(arguments: Sequence[str]) -> None:
    flags, common = tyro.cli(Flags, args=arguments, return_unknown_args=True, prog="compare")
    jobs = plan(flags, common)
    waiting = [job for job in jobs if not job.run.finished]
    for job in jobs:
        state = (
            "finished"
            if job.run.finished
            else "to resume"
            if job.run.config_file.exists()
            else "to train"
        )
        print(f"{state:<10}{job.run.folder}", file=sys.stdout if flags.dry_run else sys.stderr)
    minutes = minutes_left([(job.config, job.run) for job in waiting])
    left = f"{len(waiting)} of {len(jobs)} runs are left"
    forecast = f"{left}: about {minutes:.0f} minutes, after any first download and encoding."
    if flags.dry_run:
        print(forecast)
        return
    log.info(forecast)

    name = f"{naming.data_name(jobs[0].config.data)}-compare"
    page = flags.out / f"{name}.html"
    os.environ.setdefault("WANDB_RUN_GROUP", name)
    done: list[Job] = []
    try:
        for job in jobs:
            if done and job in waiting and job.config.seed != done[-1].config.seed:
                conclude(done, page)  # so that even a killed study leaves a report
            log.info("\nRun %d of %d: %s", len(done) + 1, len(jobs), job.run.folder)
            train(job.config)  # on a finished run, this only checks its settings and data
            done.append(job)
    except (KeyboardInterrupt, CaptioningError):
        if done:
            print(f"{conclude(done, page)['text']}\n\nReport of the finished runs: {page}")
        raise
    study = conclude(jobs, page)
    mirror = Mirror(jobs[0].config.wandb, flags.out, name=name, job_type="summary")
    mirror.log_table("scores", *findings.scores(study))
    mirror.close()
    print(
        f"{study['text']}\n\nReport: {page}\nTables, plots and overlays: {flags.out / name}-files"
    )


if __name__ == "__main__":
    sys.exit(guarded(lambda: main(sys.argv[1:])))

"""Runs a study: several seeds of several arms, each scored once on one test split.

A study saves each run's result as the run finishes, and trains only the runs that its results
lack. So it can be stopped at any moment.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from captioning import CaptioningError, Config, evaluate, report, train
from captioning.config.settings import WandbMode
from captioning.evaluation.statistics import image_scores
from captioning.runs.folder import Run
from captioning.system import files
from captioning.system.console import log
from captioning.training import pipeline
from experiments import conditions, trials
from experiments.search import Search
from experiments.study_results import Results, conditions_of
from experiments.trials import Row, as_finished

QUICK: Row = {"train_images": 200, "val_images": 40, "test_images": 60, "epochs": 2}
ELSEWHERE = "To run a study of your own, give --out a new folder."


@dataclass(frozen=True)
class Flags:
    data: str
    arms: tuple[str, ...] = ()
    """The arms to train. By default, all of them."""
    seeds: int = 5
    """Train at most this many seeds of each arm."""
    quick: bool = False
    """Run a small version of the study, with two seeds, in --out or else a folder under runs/."""
    out: Path | None = None
    """Run a whole study of your own in this folder, and leave the committed results alone."""
    tables_only: bool = False
    """Train nothing: rewrite the tables in the README and the docs from the committed results."""
    workers: int = 1
    """How many runs to train at a time. A single run uses all threads, and several use one each."""
    wandb: WandbMode = "auto"
    """How to log to W&B. auto logs online if you have a key, and offline if not."""


class Arm(NamedTuple):
    seeds: int
    other_readouts: tuple[str, ...] = ()


class Job(NamedTuple):
    arm: str
    config: Config
    other_readouts: tuple[str, ...]


@dataclass(frozen=True)
class Study:
    arms: dict[str, Arm]  # one that the search lacks is the defaults, named for its attention
    search: Search
    committed: Path  # the folder of the committed results
    runs: Path  # where the run folders of those results go
    tables: Callable[[Results, str], dict[str, str]]  # Markdown, given the results and the data

    def main(self, flags: Flags, publish: Callable[[], None]) -> None:
        """Does what the flags ask. `publish` writes the committed results into the docs."""
        if not flags.tables_only:
            self.run(flags)
        if flags.tables_only or not (flags.out or flags.quick):
            publish()

    def run(self, flags: Flags) -> None:
        """Trains the runs that the results lack, prints the tables and writes the report."""
        own = flags.out or (Path(f"{self.runs}-quick") if flags.quick else None)
        out, published = own or self.runs, self.search.data
        os.environ.setdefault("WANDB_RUN_GROUP", out.name)
        if not own:
            published.require(flags.data, ELSEWHERE)
        results = Results(own or self.committed)
        jobs = self.plan(flags, out)
        missing = [job for job in jobs if not results.has(job.arm, job.config.seed)]
        if missing or own:
            conditions.refuse_changes(results.folder, self.changes(results, flags), ELSEWHERE)
        elif flags.data != published.name:  # a named set is not downloaded just to be compared
            for change in self.changes(results, flags):
                log.warning("The tables below are of the committed runs, made with %s.", change)
        if not missing:
            log.info("%s has every run. To train them anew, give --out a folder.", results.folder)
        pipeline.encode(job.config for job in missing)
        for run, captions in as_finished(train_and_score, missing, flags.workers):
            _refuse_to_mix(run, results)
            results.add(run, captions)
            log.info("Added %s, seed %d, to %s.", run["arm"], run["seed"], results.folder)

        text = "\n".join(self.tables(results, flags.data).values())
        print(text)
        if own:
            files.write_text(out / "tables.md", text)
        _write_report(jobs, results, out)

    def plan(self, flags: Flags, out: Path) -> list[Job]:
        """Lists the runs seed by seed, so that a study that is stopped early has all its arms."""
        unknown = set(flags.arms) - self.arms.keys()
        if unknown:
            known = ", ".join(self.arms)
            raise CaptioningError(f"There is no arm {min(unknown)}. Choose from: {known}.")
        configs = {arm: self.config_of(arm, flags) for arm in flags.arms or self.arms}
        return [
            Job(
                arm,
                config.replace(seed=seed, out=out / f"{arm}-{seed}"),
                self.arms[arm].other_readouts,
            )
            for seed in range(min(flags.seeds, 2) if flags.quick else flags.seeds)
            for arm, config in configs.items()
            if seed < self.arms[arm].seeds
        ]

    def config_of(self, arm: str, flags: Flags) -> Config:
        """Returns the config of an arm's runs, without a seed or a folder.

        An arm that has a search takes its best settings, and any missing trials are run first.
        With --quick it takes the search's first candidate instead.
        """
        shared: Row = {"data": flags.data, "wandb": flags.wandb} | (QUICK if flags.quick else {})
        if arm not in self.search.varied:
            return Config(arm, **shared)
        if flags.quick:
            return Config(**self.search.candidates(arm)[0] | shared)
        self.search.run([arm], trials.Flags(flags.data, flags.workers))
        return Config(**self.search.best(arm) | shared)

    def changes(self, results: Results, flags: Flags) -> list[str]:
        """Describes how the stored runs differ from what `flags` and today's defaults would train.

        Every stored arm is checked, even if it is not in --arms, as they all share the tables.
        """
        if not all("format_version" in run for run in results.runs):
            raise CaptioningError(
                f"{results.runs_file} does not say which format its settings are in, so its runs "
                "cannot be checked. Delete that file, and it is written again from the run folders."
            )
        stored = [run for run in results.runs if run["arm"] in self.arms]
        configs = {arm: self.config_of(arm, flags) for arm in {run["arm"] for run in stored}}
        present = dict(zip(configs, conditions.of_configs(configs.values()), strict=True))
        return conditions.changes((conditions_of(run), present[run["arm"]]) for run in stored)


def train_and_score(job: Job) -> tuple[Row, list[Row]]:
    """Trains a run. Returns its entry for runs.json, and its test captions under each read-out."""
    summary, run = train(job.config), Run(Path(job.config.out))
    settings = run.settings()
    key = {"arm": job.arm, "seed": settings.seed}
    captions = _captions(run, "test", key | {"readout": settings.readout})
    for readout in job.other_readouts:
        evaluate(run.folder, readout=readout, meteor=False)
        captions += _captions(run, f"test-{readout}", key | {"readout": readout})
    record = key | {name: x for name, x in summary.items() if name not in ("run", "model")}
    made_with = conditions.of_run(run)
    record["provenance"] = run.provenance()
    record["format_version"] = made_with["format_version"]
    record["settings"] = made_with["settings"]
    return record, captions


def _captions(run: Run, evaluation: str, key: Row) -> list[Row]:
    images = run.details(evaluation)
    predictions = files.read_json(run.evaluations / f"{evaluation}-predictions.json")
    texts = {row["image_id"]: row["caption"] for row in predictions}
    scores = image_scores(np.array([image["tally"] for image in images]))
    return [
        key
        | {"image_id": image["image_id"], "caption": texts[image["image_id"]]}
        | {metric: f"{scores[metric][n]:.2f}" for metric in ("cider", "bleu4")}
        for n, image in enumerate(images)
    ]


def _refuse_to_mix(run: Row, results: Results) -> None:
    """Raises if the data or the defaults changed while the study was running."""
    new, pairs = conditions_of(run), []
    for stored in results.runs:
        old = conditions_of(stored)
        if stored["arm"] != run["arm"]:  # then only the data has to be the same
            old = new | {"data": old["data"]}
        pairs.append((old, new))
    conditions.refuse_changes(results.folder, conditions.changes(pairs), ELSEWHERE)


def _write_report(jobs: list[Job], results: Results, out: Path) -> None:
    """Writes the HTML report. It shows pictures and curves, so it needs the run folders."""
    stored = {(run["arm"], run["seed"]): conditions_of(run) for run in results.runs}

    def matches_results(job: Job) -> bool:
        run, recorded = Run(Path(job.config.out)), stored[job.arm, job.config.seed]
        return run.finished and not conditions.changes([(recorded, conditions.of_run(run))])

    folders: dict[str, list[str]] = {}
    here = list(filter(matches_results, jobs))
    for job in here:
        folders.setdefault(job.arm, []).append(job.config.out)
    if len(here) < len(jobs):
        log.info("%s has %d of the %d run folders, for the report.", out, len(here), len(jobs))
    if here:
        readouts = {job.arm: job.other_readouts for job in here}
        baseline = next(job.arm for job in jobs if job.arm in folders)
        report(folders, out / "report.html", baseline=baseline, readouts=readouts)
        print(f"Report: {out / 'report.html'}")

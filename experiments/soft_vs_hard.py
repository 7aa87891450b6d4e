"""Does hard attention beat soft? Trains the runs that the results lack, and writes the tables.

It can be stopped at any moment, and continues from there when it is started again.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from captioning import CaptioningError, Config, evaluate, report, train
from captioning.cli import guarded
from captioning.config.settings import WandbMode
from captioning.evaluation.statistics import image_scores
from captioning.runs.folder import Run
from captioning.system import files
from captioning.system.console import log
from captioning.training import pipeline
from experiments import conditions, paper_search, tables, trials
from experiments.study_results import COMMITTED, Results, conditions_of
from experiments.trials import Row, as_finished


class Arm(NamedTuple):
    seeds: int
    other_readouts: tuple[str, ...] = ()


ARMS = {
    "soft": Arm(5),
    "hard": Arm(5, ("expected", "marginal")),
    "paper-soft": Arm(3),
    "paper-hard": Arm(3, ("expected",)),
    "xu-hard": Arm(3, ("expected",)),
    "none": Arm(3),
    "random": Arm(1),
}
QUICK: Row = {"train_images": 200, "val_images": 40, "test_images": 60, "epochs": 2}
ELSEWHERE = "To run a study of your own, give --out a new folder."


@dataclass(frozen=True)
class Flags:
    data: str = "coco-wide"
    """coco-wide, or a local copy of it. Other data needs --out."""
    arms: tuple[str, ...] = tuple(ARMS)
    """The arms to train."""
    seeds: int = 5
    """Train at most this many seeds of each arm."""
    quick: bool = False
    """Run a small version of the study, with two seeds, in --out or else runs/study-quick."""
    out: Path | None = None
    """Run a whole study of your own in this folder, and leave the committed results alone."""
    tables_only: bool = False
    """Train nothing: rewrite the tables in the README and the docs from the committed results."""
    workers: int = 1
    """How many runs to train at a time. A single run uses all threads, and several use one each."""
    wandb: WandbMode = "auto"
    """How to log to W&B. auto logs online if you have a key, and offline if not."""


class Job(NamedTuple):
    arm: str
    config: Config


def settings_of(arm: str, flags: Flags) -> Row:
    """Returns the settings in which `arm` differs from the defaults.

    The paper's arms take the best settings of their search, whose missing trials are run first.
    With --quick they take the search's first candidate instead.
    """
    if arm not in paper_search.CANDIDATES:
        return {"attention": arm}
    if flags.quick:
        return paper_search.candidates(arm)[0]
    paper_search.search([arm], trials.Flags(flags.data, flags.workers))
    return paper_search.best(arm)


def config_of(arm: str, flags: Flags, results: Results) -> Config:
    """Returns the config of an arm's runs, without a seed or a folder."""
    shared: Row = {"data": flags.data, "wandb": flags.wandb} | (QUICK if flags.quick else {})
    if results.runs:  # another machine would otherwise choose its own precision
        shared["precision"] = results.runs[0]["settings"]["precision"]
    return Config(**settings_of(arm, flags) | shared)


def plan(flags: Flags, results: Results, out: Path) -> list[Job]:
    """Lists the runs seed by seed, so that a study that is stopped early has all its arms."""
    unknown = set(flags.arms) - ARMS.keys()
    if unknown:
        raise CaptioningError(f"There is no arm {min(unknown)}. Choose from: {', '.join(ARMS)}.")
    configs = {arm: config_of(arm, flags, results) for arm in flags.arms}
    return [
        Job(arm, configs[arm].replace(seed=seed, out=out / f"{arm}-{seed}"))
        for seed in range(min(flags.seeds, 2) if flags.quick else flags.seeds)
        for arm in flags.arms
        if seed < ARMS[arm].seeds
    ]


def train_and_score(job: Job) -> tuple[Row, list[Row]]:
    """Trains a run. Returns its entry for runs.json, and its test captions under each read-out."""
    summary, run = train(job.config), Run(Path(job.config.out))
    settings = run.settings()
    key = {"arm": job.arm, "seed": settings.seed}
    captions = _captions(run, "test", key | {"readout": settings.readout})
    for readout in ARMS[job.arm].other_readouts:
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


def changes_since(results: Results, flags: Flags) -> list[str]:
    """Describes how the stored runs differ from what `flags` and today's defaults would train.

    Every stored arm is checked, even if it is not in --arms, as they all share the tables.
    """
    if not all("format_version" in run for run in results.runs):
        raise CaptioningError(
            f"{results.runs_file} does not say which format its settings are in, so its runs "
            "cannot be checked. Delete that file, and it is written again from the run folders."
        )
    stored = [run for run in results.runs if run["arm"] in ARMS]
    configs = {arm: config_of(arm, flags, results) for arm in {run["arm"] for run in stored}}
    present = dict(zip(configs, conditions.of_configs(configs.values()), strict=True))
    return conditions.changes((conditions_of(run), present[run["arm"]]) for run in stored)


def refuse_to_mix(run: Row, results: Results) -> None:
    """Raises if the data or the defaults changed while the study was running."""
    new, pairs = conditions_of(run), []
    for stored in results.runs:
        old = conditions_of(stored)
        if stored["arm"] != run["arm"]:  # then only the data has to be the same
            old = new | {"data": old["data"]}
        pairs.append((old, new))
    conditions.refuse_changes(results.folder, conditions.changes(pairs), ELSEWHERE)


def run_study(flags: Flags) -> None:
    own = flags.out or (Path("runs/study-quick") if flags.quick else None)
    out = own or Path("runs/study")
    os.environ.setdefault("WANDB_RUN_GROUP", out.name)
    if not own:
        conditions.require_coco_wide(flags.data, ELSEWHERE)
    results = Results(own or COMMITTED)
    jobs = plan(flags, results, out)
    missing = [job for job in jobs if not results.has(job.arm, job.config.seed)]
    if missing or own:
        conditions.refuse_changes(results.folder, changes_since(results, flags), ELSEWHERE)
    elif flags.data != Flags.data:  # coco-wide itself is not downloaded just to be compared
        for change in changes_since(results, flags):
            log.warning("The tables below are of the committed runs, made with %s.", change)
    if not missing:
        log.info("%s has every run. To train them all anew, give --out a folder.", results.folder)
    pipeline.encode(job.config for job in missing)
    for run, captions in as_finished(train_and_score, missing, flags.workers):
        refuse_to_mix(run, results)
        results.add(run, captions)
        log.info("Added %s, seed %d, to %s.", run["arm"], run["seed"], results.folder)

    text = "\n".join(tables.of_study(results).values())
    print(text)
    if own:
        files.write_text(out / "tables.md", text)
    else:
        tables.publish()
    write_report(jobs, results, out)


def write_report(jobs: list[Job], results: Results, out: Path) -> None:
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
        readouts = {arm: ARMS[arm].other_readouts for arm in folders}
        baseline = next(job.arm for job in jobs if job.arm in folders)
        report(folders, out / "report.html", baseline=baseline, readouts=readouts)
        print(f"Report: {out / 'report.html'}")


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    if flags.tables_only:
        tables.publish()
    else:
        run_study(flags)


if __name__ == "__main__":
    sys.exit(guarded(main))

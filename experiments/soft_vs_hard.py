"""Does hard attention beat soft? Trains the runs that the results lack, and writes the tables.

It can be stopped at any moment, and goes on when it is started again.
"""

import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from captioning import CaptioningError, Config, evaluate, report, train
from captioning.cli import guarded
from captioning.config.settings import OPERATIONAL, Source, WandbMode
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.evaluation.statistics import image_scores
from captioning.runs.folder import Run
from captioning.system import files
from captioning.system.console import log
from captioning.training import pipeline
from experiments import paper_search, tables, trials
from experiments.study_results import COMMITTED, Results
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


@dataclass(frozen=True)
class Flags:
    data: str = "coco-wide"
    """coco-wide, or a local copy of it. Other data needs --out."""
    arms: tuple[str, ...] = tuple(ARMS)
    """Train these alone."""
    seeds: int = 5
    """At most this many seeds of an arm."""
    quick: bool = False
    """Every step at a small size, with two seeds, into runs/study-quick unless --out is given."""
    out: Path | None = None
    """Run a whole study of your own in this folder, and leave the committed results alone."""
    tables_only: bool = False
    """Train nothing: rewrite the tables in the README and the docs from the committed results."""
    workers: int = 1
    """Runs at a time, each on one thread. One run alone uses all threads."""
    wandb: WandbMode = "auto"
    """auto is online with a key, and offline without one. The runs form one group."""


class Job(NamedTuple):
    arm: str
    config: Config


def settings_of(arm: str, flags: Flags) -> Row:
    """A paper's arm has the best of its search, which is finished first. --quick has the first."""
    if arm not in paper_search.CANDIDATES:
        return {"attention": arm}
    if flags.quick:
        return paper_search.candidates(arm)[0]
    paper_search.search([arm], trials.Flags(flags.data, flags.workers))
    return paper_search.best(arm)


def plan(flags: Flags, out: Path) -> list[Job]:
    """Every arm's first seed comes first, so that a study that is cut short has all its arms."""
    if unknown := set(flags.arms) - ARMS.keys():
        raise CaptioningError(f"There is no arm {min(unknown)}. Choose from: {', '.join(ARMS)}.")
    shared: Row = {"data": flags.data, "wandb": flags.wandb} | (QUICK if flags.quick else {})
    settings = {arm: settings_of(arm, flags) | shared for arm in flags.arms}
    return [
        Job(arm, Config(**settings[arm], seed=seed, out=out / f"{arm}-{seed}"))
        for seed in range(min(flags.seeds, 2) if flags.quick else flags.seeds)
        for arm in flags.arms
        if seed < ARMS[arm].seeds
    ]


def train_and_score(job: Job) -> tuple[Row, list[Row]]:
    """A run's summary, and its test captions under each read-out."""
    summary, run = train(job.config), Run(Path(job.config.out))
    settings = run.settings()
    key = {"arm": job.arm, "seed": settings.seed}
    captions = _captions(run, "test", key | {"readout": settings.readout})
    for readout in ARMS[job.arm].other_readouts:
        evaluate(run.folder, readout=readout, meteor=False)
        captions += _captions(run, f"test-{readout}", key | {"readout": readout})
    kept = asdict(settings).keys() - OPERATIONAL - vars(Source()).keys()
    record = key | {name: x for name, x in summary.items() if name not in ("run", "model")}
    record["provenance"] = run.provenance()
    return record | {"settings": {k: getattr(settings, k) for k in sorted(kept)}}, captions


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


def refuse_other_data(results: Results, config: Config) -> None:
    source = Source(data=config.data, test_images=config.test_images)
    ids = {str(photo.example.id) for photo in usable_photos(load_dataset(source), ["test"], source)}
    if ids != {row["image_id"] for row in results.captions}:
        raise CaptioningError(
            f"{results.folder} holds a study on other test images than these of {config.data}. "
            "Give --out a new folder."
        )


def run_study(flags: Flags) -> None:
    own = flags.out or (Path("runs/study-quick") if flags.quick else None)
    out = own or Path("runs/study")
    os.environ.setdefault("WANDB_RUN_GROUP", out.name)
    if not own and flags.data != Flags.data:
        trials.require_coco_wide(flags.data, "Give --out a new folder.")
    results, jobs = Results(out if own else COMMITTED), plan(flags, out)
    if results.runs and (own or flags.data != Flags.data):
        refuse_other_data(results, jobs[0].config)
    if not (missing := [job for job in jobs if not results.has(job.arm, job.config.seed)]):
        log.info("%s has every run. To train them all anew, give --out a folder.", results.folder)
    pipeline.encode(job.config for job in missing)
    for run, captions in as_finished(train_and_score, missing, flags.workers):
        results.add(run, captions)
        log.info("Added %s, seed %d, to %s.", run["arm"], run["seed"], results.folder)

    text = "\n".join(tables.of_study(results).values())
    print(text)
    if own:
        files.write_text(out / "tables.md", text)
    else:
        tables.publish()
    write_report(jobs, out)


def write_report(jobs: list[Job], out: Path) -> None:
    """It shows pictures and curves, and so needs the run folders themselves."""
    folders: dict[str, list[str]] = {}
    here = [job for job in jobs if Run(Path(job.config.out)).finished]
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

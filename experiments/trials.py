"""What the studies share: training several runs at once, and trials.

A trial trains a model with some settings, and scores it without using the test images.
"""

import json
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from captioning import Config, load, train
from captioning.evaluation.decoding import decode
from captioning.evaluation.metrics import summarise
from captioning.evaluation.scoring import prepare_references
from captioning.evaluation.splits import open_split
from captioning.model import has_marginal
from captioning.runs.folder import Run
from captioning.runs.naming import short_hash
from captioning.system import files, process
from captioning.system.console import log
from captioning.training import pipeline
from experiments import conditions
from experiments.conditions import COCO_WIDE, PublishedData
from experiments.subsets import held_out

RESULTS = Path(__file__).with_name("results")
ELSEWHERE = "To run the trials anew, give --results and --out new folders."

Job = TypeVar("Job")
Result = TypeVar("Result")
Row = dict[str, Any]


@dataclass(frozen=True)
class Flags:
    data: str = "coco-wide"
    """coco-wide, or a local copy of it. Other data needs --results."""
    workers: int = 1
    """How many runs to train at a time. A single run uses all threads, and several use one each."""
    out: Path = Path("runs/trials")
    """Where to put the run folders."""
    results: Path = field(default_factory=lambda: RESULTS)
    """The folder of result files to add to. Give a new one to run every trial again."""

    @property
    def adds_to_committed(self) -> bool:
        return self.results.resolve() == RESULTS.resolve()


def as_finished(
    work: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[Result]:
    """Calls `work` on each job, in `workers` processes, and yields the results as they come."""
    os.environ.setdefault("CAPTIONING_METEOR", "0")  # it is slow, and no table takes it from a run
    if workers == 1:
        yield from map(work, jobs)
        return
    with multiprocessing.get_context("spawn").Pool(workers, _become_worker) as pool:
        yield from pool.imap_unordered(work, jobs)


def _become_worker() -> None:
    process.tune()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)


def read(name: str, folder: Path = RESULTS) -> list[Row]:
    """Returns the trials that the result file NAME.jsonl holds."""
    file = folder / f"{name}.jsonl"
    return [json.loads(x) for x in files.read_text(file).splitlines()] if file.exists() else []


def score(config: Config) -> Row:
    """Trains a run, and scores it on the validation and held-out images under each read-out."""
    summary = train(config)
    run = Run(Path(summary["run"]))
    model = load(run.folder)
    val, held = (open_split(model, run.folder, split) for split in ("val", "test"))
    photos, settings = [*held.photos, *val.photos], model.settings
    references = prepare_references([p.example.captions for p in photos], settings.tokenizer)
    readouts = ["argmax", "expected"] if settings.attention == "hard" else [settings.readout]
    cider = {}
    for readout in readouts + ["marginal"] * has_marginal(settings):
        captions = decode(model, photos, val.cache, settings.beam, readout)
        scores = summarise(references.tally([caption.scored_words for caption in captions]))
        cider[readout] = round(scores["cider"], 2)
    grounding = summary["test"].get("grounding", {}).get("references", {})
    run.checkpoint_file.unlink(missing_ok=True)
    return {
        "cider": cider,
        "swap": grounding.get("swap"),
        "best_epoch": summary["best_epoch"],
        "conditions": conditions.of_run(run),
    }


def _scored(job: tuple[Row, Config]) -> Row:
    trial, config = job
    return {"settings": trial} | score(config)


def shared_settings(
    file: Path, stored: Sequence[Row], flags: Flags, published: PublishedData = COCO_WIDE
) -> Row:
    """Returns the settings, such as the data, with which new trials can join the `stored` ones.

    Raises if those were made on other data, or with other defaults, than new trials would be.
    """
    if flags.adds_to_committed:
        published.require(flags.data, f"{file} lacks trials on {published.name}. {ELSEWHERE}")
    data = held_out.write(flags.data, flags.out / published.name / "held-out")
    shared: Row = {"data": data, "wandb": "off"}
    present = conditions.of_configs(Config(**row["settings"] | shared) for row in stored)
    pairs = zip((row["conditions"] for row in stored), present, strict=True)
    conditions.refuse_changes(file, conditions.changes(pairs), ELSEWHERE)
    return shared


def run(
    name: str, trials: Sequence[Row], flags: Flags, published: PublishedData = COCO_WIDE
) -> None:
    """Runs the trials that NAME.jsonl lacks, and adds each to that file as it finishes.

    A trial is given as the settings in which it differs from the defaults. `published` is the data
    set that the committed file is about.
    """
    file, rows = flags.results / f"{name}.jsonl", read(name, flags.results)
    missing = [trial for trial in trials if trial not in [row["settings"] for row in rows]]
    if not missing:
        return
    shared = shared_settings(file, rows, flags, published)
    folder = flags.out / published.name
    configs = [Config(**trial, **shared, out=folder / short_hash(trial)) for trial in missing]
    pipeline.encode(configs)
    jobs = list(zip(missing, configs, strict=True))
    for number, row in enumerate(as_finished(_scored, jobs, flags.workers), 1):
        rows.append(row)
        files.write_text(file, "".join(f"{json.dumps(x)}\n" for x in rows))
        log.info("Trial %d of %d: CIDEr %s", number, len(missing), row["cider"])

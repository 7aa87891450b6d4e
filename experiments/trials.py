"""What the studies share: running many runs at once, and scoring settings without test images."""

import json
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from captioning import CaptioningError, Config, load, train
from captioning.config.settings import Source
from captioning.data.coco import wide_list
from captioning.data.sources import load_dataset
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
from experiments.subsets import held_out

RESULTS = Path(__file__).with_name("results")

Job = TypeVar("Job")
Result = TypeVar("Result")
Row = dict[str, Any]


@dataclass(frozen=True)
class Flags:
    data: str = "coco-wide"
    """coco-wide, or a local copy of it."""
    workers: int = 1
    """Runs at a time, each on one thread. One run alone uses all threads."""
    out: Path = Path("runs/trials")
    """For the run folders."""


def as_finished(
    work: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[Result]:
    os.environ.setdefault("CAPTIONING_METEOR", "0")  # it is slow, and in no table
    if workers == 1:
        yield from map(work, jobs)
        return
    with multiprocessing.get_context("spawn").Pool(workers, _become_worker) as pool:
        yield from pool.imap_unordered(work, jobs)


def _become_worker() -> None:
    process.tune()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)


def require_coco_wide(data: str, remedy: str = "Give --data coco-wide, or a copy of it.") -> None:
    """The committed results are coco-wide's, and scores on other data must not join them."""
    listed = {row["id"] for row in wide_list() if row["split"] == "test"}
    if {str(example.id) for example in load_dataset(Source(data=data)).split("test")} != listed:
        raise CaptioningError(
            f"{data} has other test images than coco-wide, so its scores cannot join those in "
            f"{RESULTS}. {remedy}"
        )


def read(name: str) -> list[Row]:
    file = RESULTS / f"{name}.jsonl"
    return [json.loads(x) for x in files.read_text(file).splitlines()] if file.exists() else []


def score(config: Config) -> Row:
    """Trains a run, and scores it on the validation and held-out images under each read-out."""
    summary = train(config)
    model = load(run := summary["run"])
    val, held = (open_split(model, run, split) for split in ("val", "test"))
    photos, settings = [*held.photos, *val.photos], model.settings
    references = prepare_references([p.example.captions for p in photos], settings.tokenizer)
    readouts = ["argmax", "expected"] if settings.attention == "hard" else [settings.readout]
    cider = {}
    for readout in readouts + ["marginal"] * has_marginal(settings):
        captions = decode(model, photos, val.cache, settings.beam, readout)
        scores = summarise(references.tally([caption.scored_words for caption in captions]))
        cider[readout] = round(scores["cider"], 2)
    grounding = summary["test"].get("grounding", {}).get("references", {})
    Run(Path(run)).checkpoint_file.unlink(missing_ok=True)
    return {"cider": cider, "swap": grounding.get("swap"), "best_epoch": summary["best_epoch"]}


def _scored(job: tuple[Row, Config]) -> Row:
    trial, config = job
    return {"settings": trial} | score(config)


def run(name: str, trials: Sequence[Row], flags: Flags) -> None:
    """Adds each trial that results/NAME.jsonl lacks to it, as it finishes. A trial is settings."""
    rows = read(name)
    if not (missing := [x for x in trials if x not in [row["settings"] for row in rows]]):
        return
    require_coco_wide(flags.data, f"First make the trials that {name}.jsonl lacks on coco-wide.")
    data = held_out.write(flags.data, flags.out / "held-out")
    configs = [
        Config(**trial, data=data, out=flags.out / short_hash(trial), wandb="off")
        for trial in missing
    ]
    pipeline.encode(configs)
    for row in as_finished(_scored, list(zip(missing, configs, strict=True)), flags.workers):
        rows.append(row)
        files.write_text(RESULTS / f"{name}.jsonl", "".join(f"{json.dumps(x)}\n" for x in rows))
        log.info("Trial %d of %d: CIDEr %s", len(rows), len(trials), row["cider"])

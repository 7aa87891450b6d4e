"""The last stage of a run: its best model on the test split, the overlays and the summary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from captioning.data.screening import Photo
from captioning.evaluation import statistics
from captioning.evaluation.metrics import METRICS
from captioning.evaluation.splits import Evaluation, without_learnt
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner
from captioning.runs.folder import Run
from captioning.runs.formats import write_record
from captioning.runs.models import model_file
from captioning.system import distributed, files
from captioning.system.console import log
from captioning.system.files import content_hash
from captioning.training.checkpoints import Progress
from captioning.training.preparation import Setup
from captioning.viz import overlays

OVERLAYS = 8  # they are of the first test images, so all runs on one data set draw the same ones
EXAMPLES = 3  # captions shown before and after fine-tuning, also of the first test images
FEWEST = 30  # with fewer test images than this, an interval cannot be relied on


def evaluate_best(
    setup: Setup, run: Run, state: Progress, log_row: Callable[[Mapping[str, Any]], None]
) -> dict[str, Any]:
    """Scores `setup.model` on the test split, draws its attention, and writes the run's summary."""
    model, settings, train = setup.model, setup.settings, setup.splits["train"]
    test = without_learnt(model, setup.splits["test"], settings.keep_copies, originals=train)

    def evaluation(model: Captioner, name: str) -> Evaluation:
        stem, decoding = run.evaluations / name, model.decoding(None, None)
        return Evaluation(model, setup.dataset, test, setup.cache, stem, "test", *decoding)

    tested = evaluation(model, "test")
    scores = tested.scores()
    summary = _summary(setup, state) | {"test": scores}
    if setup.parent and "cider" in scores:
        # The starting model is decoded as it was for validation at epoch 0.
        setup.parent.settings = replace(setup.parent.settings, no_repeat=settings.no_repeat)
        summary["start"] = _before_fine_tuning(run, evaluation(setup.parent, "start"), tested)
    figures = scores | scores.get("grounding", {}).get("references", {})
    logged = [k for k in (*METRICS, "cells_read", "one_cell", "mass", "swap") if k in figures]
    log_row({"step": state.step} | {f"test_{k}": figures[k] for k in logged})
    if distributed.is_main():
        _draw(run, test, tested.captions)
        summary["model"] = content_hash(run.model_file)
        write_record(run.summary_file, summary)
    return {"run": str(run.folder), **distributed.from_main(summary)}


def _summary(setup: Setup, state: Progress) -> dict[str, Any]:
    model, train = setup.model, setup.splits["train"]
    summary: dict[str, Any] = {
        "train_images": len(train),
        "train_captions": sum(len(photo.example.captions) for photo in train),
        "words": len(model.vocabulary),
        "parameters": sum(x.numel() for x in model.decoder.parameters() if x.requires_grad),
        "epochs": state.epoch,
        "best_epoch": state.best_epoch,
        "val_cider": state.best_cider,
        "seconds": round(state.seconds, 2),
        "copies_left_out": len(setup.dataset.leaks),
    }
    if state.reward_from is not None:
        summary["stage"] = "reward" if state.best_epoch > state.reward_from else "likelihood"
        summary["likelihood_val_cider"] = state.likelihood_cider
    return summary


def _before_fine_tuning(run: Run, before: Evaluation, after: Evaluation) -> dict[str, Any]:
    """The starting model's test scores, a few captions by both models, and the gain in CIDEr."""
    start: dict[str, Any] = {"test": before.scores()}
    first = zip(after.photos[:EXAMPLES], before.captions, after.captions, strict=False)
    start["examples"] = [
        {"image": photo.path.name, "reference": photo.example.captions[0]}
        | {"before": old.text, "after": new.text}
        for photo, old, new in first
        if photo.references
    ]
    if distributed.is_main():
        init = str(after.model.settings.init)
        start["model"] = content_hash(
            run.start_file if run.start_file.exists() else model_file(init)
        )
        start["gain"] = _gain(run, start["test"]["images"])
    return start


def _draw(run: Run, photos: Sequence[Photo], captions: Sequence[Caption]) -> None:
    for number, caption in enumerate(captions[:OVERLAYS]):
        name = f"{number + 1}-{files.fit_name(photos[number].path.stem)}"
        overlays.save_picture(run.overlays / f"{name}.png", caption.overlay())
        if number == 0:
            caption.save_gif(run.overlays / f"{name}.gif")


def cider_of(run: Run, evaluation: str) -> np.ndarray:
    images = run.details(evaluation)
    return statistics.image_scores(np.array([image["tally"] for image in images]))["cider"]


def _gain(run: Run, images: int) -> dict[str, Any]:
    """The gain in CIDEr over the starting model, with an interval that is paired by image."""
    gain = statistics.interval([cider_of(run, "test")], [cider_of(run, "start")])
    clear = gain.clear and images >= FEWEST
    if not clear and (images < FEWEST or gain.margin):
        log.warning(
            "%d test images are too few to tell whether fine-tuning helped. Four times as many "
            "would halve the interval.",
            images,
        )
    return {"mean": gain.mean, "margin": gain.margin, "clear": clear}

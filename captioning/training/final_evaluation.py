"""The end of a run: its best model on the test split, the overlays and the summary."""

from dataclasses import replace
from typing import Any

import numpy as np

from captioning.data.dataset import Dataset
from captioning.data.screening import Photo
from captioning.evaluation import statistics
from captioning.evaluation.metrics import METRICS
from captioning.evaluation.splits import Evaluation, without_learnt
from captioning.inference.captioner import Captioner
from captioning.runs.folder import Run
from captioning.runs.formats import write_record
from captioning.runs.models import model_file
from captioning.system import distributed, files
from captioning.system.console import log
from captioning.system.files import content_hash
from captioning.training.loop import Trainer
from captioning.viz import overlays

OVERLAYS = 8  # the first test images, so that all runs on one data set draw the same ones
EXAMPLES = 3  # of captions before and after fine-tuning, also the first
FEWEST = 30  # images, below which the interval cannot be relied on


def finish(
    trainer: Trainer, dataset: Dataset, splits: dict[str, list[Photo]], parent: Captioner | None
) -> dict[str, Any]:
    """Score the best model on the test split, once, and draw its attention."""
    run, model, state, test = trainer.run, trainer.model, trainer.state, splits["test"]
    if parent and not model.settings.keep_copies:
        test = without_learnt(parent, test)

    def tested(model: Captioner, name: str) -> Evaluation:
        stem, decoding = run.evaluations / name, model.decoding(None, None)
        return Evaluation(model, dataset, test, trainer.cache, stem, "test", *decoding)

    trainer.take_best()
    after = tested(model, "test")
    scores, captions = after.scores(), after.captions
    summary: dict[str, Any] = {
        "train_images": len(splits["train"]),
        "train_captions": sum(len(photo.example.captions) for photo in splits["train"]),
        "words": len(model.vocabulary),
        "parameters": sum(x.numel() for x in model.decoder.parameters() if x.requires_grad),
        "epochs": state.epoch,
        "best_epoch": state.best_epoch,
        "val_cider": state.best_cider,
        "seconds": round(state.seconds, 2),
        "copies_left_out": len(dataset.leaks),
        "test": scores,
    }
    if state.reward_from is not None:
        summary["stage"] = "reward" if state.best_epoch > state.reward_from else "likelihood"
        summary["likelihood_val_cider"] = state.likelihood_cider
    if parent and model.settings.init and "cider" in scores:
        parent.settings = replace(parent.settings, no_repeat=model.settings.no_repeat)  # as epoch 0
        before = tested(parent, "start")
        summary["start"] = {"test": before.scores()}
        summary["start"]["examples"] = [
            {"image": photo.path.name, "reference": photo.example.captions[0]}
            | {"before": old.text, "after": new.text}
            for photo, old, new in zip(test[:EXAMPLES], before.captions, captions, strict=False)
            if photo.references
        ]
        if distributed.is_main():
            start = run.start_file if run.start_file.exists() else model_file(model.settings.init)
            summary["start"]["model"] = content_hash(start)
            summary["start"]["gain"] = _gain(run, scores["images"])
    figures = scores | scores.get("grounding", {}).get("references", {})
    logged = [k for k in (*METRICS, "cells_read", "one_cell", "mass", "swap") if k in figures]
    trainer.tracker.log({"step": state.step} | {f"test_{k}": figures[k] for k in logged})
    if distributed.is_main():
        for number, caption in enumerate(captions[:OVERLAYS]):
            name = f"{number + 1}-{files.fit_name(test[number].path.stem)}"
            overlays.save_picture(run.overlays / f"{name}.png", caption.overlay())
            if number == 0:
                caption.save_gif(run.overlays / f"{name}.gif")
        summary["model"] = content_hash(run.model_file)
        write_record(run.summary_file, summary)
    return {"run": str(run.folder), **distributed.from_main(summary)}


def cider_of(run: Run, evaluation: str) -> np.ndarray:
    images = run.details(evaluation)
    return statistics.image_scores(np.array([image["tally"] for image in images]))["cider"]


def _gain(run: Run, images: int) -> dict[str, Any]:
    """In CIDEr, over the starting model, image by image."""
    gain = statistics.interval([cider_of(run, "test")], [cider_of(run, "start")])
    clear = gain.clear and images >= FEWEST
    if not clear and (images < FEWEST or gain.margin):
        log.warning(
            "%d test images are too few to tell whether fine-tuning helped. Four times as many "
            "would halve the interval.",
            images,
        )
    return {"mean": gain.mean, "margin": gain.margin, "clear": clear}

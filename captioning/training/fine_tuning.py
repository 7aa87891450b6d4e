"""Starting from a trained model, on other data."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from captioning.config.settings import Settings
from captioning.inference import novelty
from captioning.inference.captioner import Captioner
from captioning.runs.folder import Run
from captioning.runs.models import origin, read_model
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.training.recipe import DataStats

FEW = 1000  # training images, below which a run from nothing suggests --init
# The standard deviation of one image's gain in CIDEr, roughly. A formula is all right or all wrong.
SPREAD, FORMULAIC_SPREAD = 80, 300
NEVER = -1e4  # a logit


def starting_model(run: Run, init: str, words: Sequence[str] = ()) -> str | Path | None:
    """The run's own copy, once it has one. Else `init`, if the run's `words` begin with its own."""
    if run.start_file.exists():
        return run.start_file
    if not words:
        return init
    with suppress(CaptioningError):
        known = read_model(init)[2]["words"]
        return init if words[: len(known)] == known else None
    return None


@torch.no_grad()
def inherit(model: Captioner, parent: Captioner) -> None:
    """Copy the weights, and what the parent knows of its data."""
    own = model.decoder.state_dict()
    for name, weights in parent.decoder.state_dict().items():
        if name in own:  # a control has no attention
            own[name][tuple(map(slice, weights.shape))] = weights
    init = str(model.settings.init)
    model.ancestors = [origin(init, parent.settings), *parent.ancestors]
    model.spellings = parent.spellings | model.spellings
    model.seen |= parent.seen
    model.sketches |= parent.sketches
    model.fingerprints |= parent.fingerprints
    model.novelty_detectors += parent.novelty_detectors


def inherit_from_run(model: Captioner, run: Run) -> None:
    """Where the starting model is gone. The weights will come from the checkpoint."""
    if not run.finished:
        log.warning(
            "%s is no longer the model that this run started from. The run goes on from its own "
            "weights, and leaves out the starting model's scores.",
            model.settings.init,
        )
    if run.model_file.exists():
        tensors = read_model(run.model_file)[1]
        model.remember_stored(tensors)
        model.novelty_detectors += novelty.from_tensors(tensors)


def word_bias(model: Captioner) -> Tensor | None:
    """The output layer's, if the decoder has a layer of that name and shape."""
    bias = getattr(getattr(model.decoder, "output", None), "bias", None)
    return bias.data if bias is not None and len(bias) == len(model.vocabulary) else None


@contextmanager
def without_new_words(model: Captioner, parent: Captioner) -> Iterator[None]:
    """Before any training, `model` then writes what `parent` writes."""
    bias = word_bias(model)
    new = torch.zeros(0) if bias is None else bias[len(parent.vocabulary) :]
    before = new.clone()
    new.fill_(NEVER)
    try:
        yield
    finally:
        new.copy_(before)


def advise(settings: Settings, data: DataStats, test_images: int) -> None:
    """Before training: whether to fine-tune, and what the test split will be able to show."""
    if settings.init:
        spread = FORMULAIC_SPREAD if data.wording == "formulaic" else SPREAD
        log.info(
            "%s test images can show a gain of roughly %.0f CIDEr or more. Four times as many "
            "would halve that; --test-images sets their number.",
            *(f"{test_images:,}", 2 * spread / math.sqrt(max(test_images, 1))),
        )
    elif data.images < FEW and settings.data != "scenes" and not settings.train_images:
        log.info(
            "%d photographs are few to learn from. --init demo-%s starts from a trained model, "
            "and usually does much better.",
            *(data.images, "hard" if settings.attention == "hard" else "soft"),
        )

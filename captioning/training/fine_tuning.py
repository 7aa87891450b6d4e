"""Fine-tuning: starting a run from a trained model, which is called its parent."""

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

FEW = 1000  # training images, below which a run from scratch suggests --init
# Roughly the standard deviation of one image's gain in CIDEr. It is larger for formulaic captions,
# which tend to be either wholly right or wholly wrong.
SPREAD, FORMULAIC_SPREAD = 80, 300
NEVER = -1e4  # the logit of a banned word


def starting_model(run: Run, init: str, words: Sequence[str] = ()) -> str | Path | None:
    """The model file to start from, or None if it is no longer available.

    That is the run's own copy once it has one. Otherwise it is `init`, provided that the run's
    vocabulary, `words`, still begins with that model's.
    """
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
    """Copies the parent's weights, spellings and record of its training images into `model`."""
    own = model.decoder.state_dict()
    for name, weights in parent.decoder.state_dict().items():
        if name in own:  # under none or random, there are no attention weights
            own[name][tuple(map(slice, weights.shape))] = weights
    init = str(model.settings.init)
    model.ancestors = [origin(init, parent.settings), *parent.ancestors]
    model.spellings = parent.spellings | model.spellings
    model.seen |= parent.seen
    model.sketches |= parent.sketches
    model.fingerprints |= parent.fingerprints
    model.novelty_detectors += parent.novelty_detectors


def inherit_from_run(model: Captioner, run: Run) -> None:
    """Takes the record of training images from the run's own model, when the parent is gone.

    The weights will come from the checkpoint.
    """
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
    """The bias of the decoder's `output` layer, if it has one with an entry for each word."""
    bias = getattr(getattr(model.decoder, "output", None), "bias", None)
    return bias.data if bias is not None and len(bias) == len(model.vocabulary) else None


@contextmanager
def without_new_words(model: Captioner, parent: Captioner) -> Iterator[None]:
    """Bans the words that `parent` lacks, so that the untrained `model` writes as it does."""
    bias = word_bias(model)
    new = torch.zeros(0) if bias is None else bias[len(parent.vocabulary) :]
    before = new.clone()
    new.fill_(NEVER)
    try:
        yield
    finally:
        new.copy_(before)


def advise(settings: Settings, data: DataStats, test_images: int) -> None:
    """Logs, before training, whether to fine-tune and how small a gain the test split can show."""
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

"""Starting from a trained model, on other data."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from captioning.config.options import BEST, BEST_OF_VERSION_3, FAITHFUL, USUAL, Config, flag
from captioning.config.settings import ARCHITECTURE, Settings
from captioning.inference import novelty
from captioning.inference.captioner import Captioner
from captioning.runs import formats
from captioning.runs.folder import Run
from captioning.runs.models import DEMOS, is_elided, is_path, model_file, origin, read_model
from captioning.system import files, plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.training.defaults import Amount

FEW = 1000  # training images, below which a run from nothing suggests --init
# The standard deviation of one image's gain in CIDEr, roughly. A formula is all right or all wrong.
SPREAD, FORMULAIC_SPREAD = 80, 300
NEVER = -1e4  # a logit
# A command line may spell out the defaults, or ask for a preset's encoder.
TOLERATED = {("image_size", 224)}.union(
    *(recipe.items() for recipe in (USUAL, BEST, BEST_OF_VERSION_3, FAITHFUL))
)


def with_parents_architecture(config: Config, run: Run) -> Config:
    """`config` as it is, unless it fine-tunes. Nothing that the model names is imported."""
    if not config.init:
        return config
    if _has_started(run) and run.settings().init == config.init:
        parent = run.settings()
    else:
        parent = read_model(os.path.expanduser(config.init))[0]
    plugins.require_trust(config.init, parent.parts, config.trust)
    kept = {name: getattr(parent, name) for name in ARCHITECTURE}
    if parent.tokenizer in ("segmented", "spaces"):
        kept["tokenizer"] = config.tokenizer or parent.tokenizer
    weights = None if is_elided(parent.encoder_weights) else parent.encoder_weights
    return replace(config, **kept, encoder_weights=config.encoder_weights or weights)


def _has_started(run: Run) -> bool:
    """Whether the run holds the weights that it started from, or later ones."""
    own = (run.start_file, run.checkpoint_file, run.summary_file)
    return run.config_file.exists() and any(file.exists() for file in own)


def without_overruled(config: Config, run: Run) -> Config:
    """Fine-tuning keeps a model's architecture, whatever the flags say."""
    kept = with_parents_architecture(config, run)
    for name in ARCHITECTURE:
        if (asked := getattr(config, name)) not in (None, (), getattr(kept, name)):
            reason = (
                f"{config.init} has {flag(name)} {getattr(kept, name)}, and fine-tuning keeps a "
                "model's architecture"
            )
            if (name, asked) not in TOLERATED:
                raise CaptioningError(f"{reason}. Leave out {flag(name)} {asked}.")
            log.warning("%s %s does nothing here: %s.", flag(name), asked, reason)
            config = config.opened([name])
    return config


def follow_replaced_demo(run: Run, config: Config) -> None:
    """A run that stopped before its first step, and whose demo model is gone, takes today's."""
    if not run.config_file.exists() or _has_started(run):
        return
    if _began_from_replaced_demo(run) and run.settings().init == config.init:
        log.warning("%s has no weights yet, and starts from today's %s.", run.folder, config.init)
        run.amend({name: getattr(config, name) for name in ARCHITECTURE})


def _began_from_replaced_demo(run: Run) -> bool:
    """Later formats keep a copy of the starting model, and version 1 had no demo models."""
    init = str(run.settings().init)
    return run.version == 2 and init in DEMOS and not is_path(init)


def starting_model(run: Run, init: str) -> str | Path | None:
    """The run's own copy, once it has one. None if it has none, and `init` is another model now."""
    if run.start_file.exists():
        return run.start_file
    if not _has_started(run):
        return init
    if _began_from_replaced_demo(run):
        return None
    if not run.model_file.exists():  # nothing else has the vocabulary
        return init
    try:
        words = read_model(init)[2]["words"]
    except CaptioningError:
        return None
    return init if read_model(run.model_file)[2]["words"][: len(words)] == words else None


def starting_words(run: Run, init: str | None) -> list[str]:
    start = init and starting_model(run, init)
    return read_model(start)[2]["words"] if start else []


def keep_starting_model(run: Run, init: str) -> None:
    if not _has_started(run):
        files.write_bytes(run.start_file, model_file(init).read_bytes())


def inherited_words(run: Run, parent: Captioner | None) -> list[str]:
    """They come first in the new vocabulary."""
    if parent:
        return parent.vocabulary.words
    if run.model_file.exists():
        return read_model(run.model_file)[2]["words"]
    return formats.demo_words_of_version_2()  # `starting_model` gives None in no other case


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
        model.seen |= set(tensors["seen"].tolist())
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


def advise(settings: Settings, amount: Amount, test_images: int) -> None:
    """Before training: whether to fine-tune, and what the test split will be able to show."""
    if settings.init:
        if not settings.reward:
            log.info(
                "Fine-tuning for %d epochs, at a rate of %g and a dropout of %g.",
                *(settings.epochs, settings.lr, settings.dropout),
            )
        spread = FORMULAIC_SPREAD if amount.wording == "formulaic" else SPREAD
        log.info(
            "%s test images can show a gain of roughly %.0f CIDEr or more. Four times as many "
            "would halve that; --test-images sets their number, unless the data has its own split.",
            *(f"{test_images:,}", 2 * spread / math.sqrt(test_images)),
        )
    elif amount.images < FEW and settings.data != "scenes" and not settings.train_images:
        log.info(
            "%d photographs are few to learn from. --init demo-%s starts from a trained model, "
            "and usually does much better.",
            *(amount.images, "hard" if settings.attention == "hard" else "soft"),
        )

"""Starting from a trained model, on other data."""

import os
from dataclasses import replace

import torch

from captioning.config.options import PRESETS, USUAL, Config, flag
from captioning.config.settings import ARCHITECTURE
from captioning.inference.captioner import Captioner
from captioning.runs.models import is_elided, origin, read_model
from captioning.system import plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError

# A command line may spell out the defaults, or ask for the best recipe.
TOLERATED = {
    *USUAL.items(),
    ("image_size", 224),
    ("image_size", PRESETS["best"]["all"]["image_size"]),
}


def with_parents_architecture(config: Config) -> Config:
    """`config` as it is, unless it fine-tunes. Nothing that the model names is imported."""
    if not config.init:
        return config
    parent = read_model(os.path.expanduser(config.init))[0]
    plugins.require_trust(config.init, parent.parts, config.trust)
    kept = {name: getattr(parent, name) for name in ARCHITECTURE}
    if parent.tokenizer == "spaces":
        kept["tokenizer"] = config.tokenizer or parent.tokenizer
    weights = None if is_elided(parent.encoder_weights) else parent.encoder_weights
    return replace(config, **kept, encoder_weights=config.encoder_weights or weights)


def without_overruled(config: Config) -> Config:
    """Fine-tuning keeps a model's architecture, whatever the flags say."""
    kept = with_parents_architecture(config)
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


@torch.no_grad()
def inherit(model: Captioner, parent: Captioner) -> None:
    """Copy the weights. The parent's words come first in the new vocabulary, and keep theirs."""
    own = model.decoder.state_dict()
    for name, weights in parent.decoder.state_dict().items():
        if name in own:  # a control has no attention
            own[name][tuple(map(slice, weights.shape))] = weights
    model.ancestors = [origin(str(model.settings.init), parent.settings), *parent.ancestors]
    model.spellings = parent.spellings | model.spellings
    model.seen |= parent.seen
    model.novelty_detectors += parent.novelty_detectors

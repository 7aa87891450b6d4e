"""Starting from a trained model, on other data."""

from dataclasses import replace

import torch

from captioning.captioner import Captioner
from captioning.config import ARCHITECTURE, Config, flag
from captioning.errors import CaptioningError

BY_WORD = ("embedding.weight", "output.weight", "output.bias")


def with_architecture_of(parent: Captioner, config: Config) -> Config:
    default = Config()
    kept = {name: getattr(parent.config, name) for name in (*ARCHITECTURE, "encoder_weights")}
    for name in ARCHITECTURE:
        if (asked := getattr(config, name)) not in (getattr(default, name), kept[name]):
            raise CaptioningError(
                f"{config.init} has {flag(name)} {kept[name]}, and fine-tuning keeps a model's "
                f"architecture. Leave out {flag(name)} {asked}."
            )
    return replace(config, **kept)


@torch.no_grad()
def inherit(model: Captioner, parent: Captioner) -> None:
    """Copy the weights, those of words by the word. A control has no attention to pass on."""
    own = model.decoder.state_dict()
    ids = {word: number for number, word in enumerate(model.vocabulary.words)}
    rows = [ids[word] for word in parent.vocabulary.words]
    for name, weights in parent.decoder.state_dict().items():
        if name in BY_WORD:
            own[name][rows] = weights
        elif name in own:
            own[name].copy_(weights)
    model.seen |= parent.seen

"""The plain model with the package's weights."""

import torch
from torch import Tensor

from captioning.config.settings import Settings
from captioning.model.decoder import Decoder
from experiments.plain import PlainCaptioner, PlainVotes


def in_plain_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The package's weights, or their gradients, under the plain model's names."""
    plain = {name.removeprefix("cells.").removeprefix("score."): x for name, x in tensors.items()}
    inputs = [name for name in ("lstm_word.weight", "lstm_context.weight") if name in plain]
    plain["lstm.weight_ih"] = torch.cat([plain.pop(name) for name in inputs], dim=1)
    plain["lstm.bias_ih"] = plain.pop("lstm_word.bias")
    plain["lstm.weight_hh"] = plain.pop("lstm_hidden.weight")
    return plain


def plain_copy(decoder: Decoder, settings: Settings) -> PlainCaptioner:
    weights = in_plain_names(decoder.state_dict())
    words, features = len(weights["output.bias"]), weights["project.weight"].shape[1]
    kind = PlainVotes if settings.decoder == "votes" else PlainCaptioner
    twin = kind(settings, words, features, weights.pop("places")).to(decoder.output.weight)
    twin.load_state_dict(twin.state_dict() | weights)
    return twin

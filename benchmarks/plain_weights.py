"""The plain model with the package's weights."""

from torch import Tensor

from benchmarks.plain import PlainVotes, PlainXu
from captioning.config.settings import Settings
from captioning.model.decoder import Decoder


def in_plain_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The package's weights, or their gradients, under the plain model's names."""
    return {
        name.removeprefix("cells.").removeprefix("score.").removesuffix("_l0"): x
        for name, x in tensors.items()
        if x is not None
    }


def plain_copy(decoder: Decoder, settings: Settings) -> PlainXu:
    weights = in_plain_names(decoder.state_dict())
    words, features = len(weights["output.bias"]), weights["project.weight"].shape[1]
    kind = PlainVotes if settings.decoder == "votes" else PlainXu
    plain = kind(settings, words, features, weights.pop("places")).to(decoder.embedding.weight)
    plain.load_state_dict(plain.state_dict() | weights)
    return plain

"""The decoders, and the loops that run them. Start with `decoder.py`."""

from captioning.config.settings import DecoderSettings
from captioning.encoders.encoder import Grid
from captioning.model.decoder import Decoder
from captioning.model.votes import Votes
from captioning.model.xu import Xu
from captioning.system import plugins

DECODERS: dict[str, type[Decoder]] = {"votes": Votes, "xu": Xu}


def find_decoder(name: str) -> type[Decoder]:
    return plugins.find("--decoder", name, DECODERS, Decoder)


def has_marginal(settings: DecoderSettings) -> bool:
    """Whether the model can be decoded by the read-out of that name."""
    return settings.attention == "hard" and issubclass(find_decoder(settings.decoder), Votes)


def build_decoder(settings: DecoderSettings, words: int, grid: Grid) -> Decoder:
    return find_decoder(settings.decoder)(settings, words, grid)

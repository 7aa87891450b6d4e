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
    """Whether a model with these settings can be decoded by the marginal read-out."""
    return settings.attention == "hard" and find_decoder(settings.decoder).gives_cell_log_probs()


def build_decoder(settings: DecoderSettings, words: int, grid: Grid) -> Decoder:
    return find_decoder(settings.decoder)(settings, words, grid)

"""From settings to a model's two halves."""

import torch

from captioning.config.settings import DecoderSettings, EncoderSettings
from captioning.encoders.encoder import Encoder, Grid
from captioning.model.decoder import Decoder
from captioning.model.votes import Votes
from captioning.model.xu import Xu
from captioning.system.devices import Precision

DECODERS: dict[str, type[Decoder]] = {"votes": Votes, "xu": Xu}


def build_encoder(settings: EncoderSettings, device: torch.device, precision: Precision) -> Encoder:
    name, size, weights = settings.encoder, settings.image_size, settings.encoder_weights
    return Encoder(name, size, weights, device, settings.grid, precision)


def build_decoder(settings: DecoderSettings, words: int, grid: Grid) -> Decoder:
    return DECODERS[settings.decoder](settings, words, grid)

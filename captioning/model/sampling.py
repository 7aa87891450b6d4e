"""Captions drawn from the model, word by word."""

import math

import torch
from torch import Tensor

from captioning.attention.readouts import Readout, draw
from captioning.model.decoder import Decoder
from captioning.model.trace import Trace
from captioning.tokens import END, PAD, START


@torch.no_grad()
def sample_captions(
    decoder: Decoder, features: Tensor, readout: Readout, count: int, max_words: int
) -> Trace:
    """`count` independent captions of each image. Unlike the search's, they may be any tokens.

    The padding token alone is never drawn, as a caption with it could not be replayed.
    """
    memory = decoder.prepare(features)
    state = decoder.start(memory, count)
    token = torch.full((len(features), count), START, device=features.device)
    going = torch.ones_like(token, dtype=torch.bool)
    steps = []
    for t in range(max_words):
        state, glance, log_probs = decoder.next_word(memory, state, token, t, readout)
        mean_log_prob = log_probs.mean(-1)
        log_probs[..., PAD] = -math.inf
        token = draw(log_probs, 1)[..., 0].where(going, PAD)
        log_prob = log_probs.gather(-1, token[..., None])[..., 0]
        looks = glance.log_alpha, glance.weights, glance.log_pick, glance.gate
        steps.append(Trace(token, going, log_prob, mean_log_prob, *looks))
        if not (going := going & (token != END)).any():
            break
    return Trace(*(torch.stack(column, dim=2) for column in zip(*steps, strict=True))).masked()

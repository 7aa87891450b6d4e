"""From cells to `Caption`s: the search, and all that is told of each word."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioning.attention.readouts import find_readout
from captioning.data.vocabulary import Vocabulary
from captioning.model.decoder import Decoder
from captioning.model.forcing import Forcing
from captioning.model.rivals import rivals
from captioning.model.search import beam_search, merit
from captioning.model.trace import Trace
from captioning.model.votes import Votes
from captioning.result import Caption
from captioning.settings import Settings
from captioning.steering import Steering

ALTERNATIVES = 5  # for each word
ROOM = 10  # words that may follow a prefix, however long it is


@dataclass(frozen=True)
class Request:
    beam: int
    readout: str
    top: int = 1
    no_repeat: int | None = None
    steering: Steering = field(default_factory=Steering)
    brief: bool = False  # leave out what scoring has no use for


def describe(
    decoder: Decoder,
    vocabulary: Vocabulary,
    settings: Settings,
    features: Tensor,
    images: Sequence[Any],
    request: Request,
) -> list[list[Caption]]:
    """Each image's best captions, from its features (B, rows, columns, D)."""
    grid, cells, given = features.shape[1:3], features.flatten(1, 2), request.steering.words
    visible = request.steering.visible(*grid)
    found = beam_search(
        decoder,
        cells,
        find_readout(request.readout),
        request.beam,
        max(settings.max_words, len(given) + ROOM if given else 0),
        settings.length_penalty,
        request.no_repeat,
        request.steering.tokens(vocabulary),
        visible,
    )
    found = Trace(*(x[:, : request.top] for x in found))
    trace = Trace(*(x.cpu() for x in found))
    merits, alpha = merit(trace, settings.length_penalty), trace.log_alpha.exp()
    if not request.brief:
        memory = decoder.prepare(cells, visible)
        tokens, chances = (x.tolist() for x in rivals(decoder, memory, found, ALTERNATIVES))
        posterior = _posterior(decoder, cells, trace.tokens, visible)

    def caption(b: int, n: int) -> Caption:
        words = [*given, *vocabulary.decode(trace.tokens[b, n, len(given) :].tolist())]

        def maps(x: Tensor) -> np.ndarray:
            return x[b, n, : len(words)].unflatten(1, grid).numpy().copy()

        result = Caption(
            words,
            trace.log_prob[b, n].sum().item(),
            merits[b, n].item(),
            maps(trace.weights),
            maps(alpha),
            request.readout,
            images[b],
            word_log_probs=trace.log_prob[b, n, : len(words)].numpy().copy(),
            tokenizer=vocabulary.tokenizer,
        )
        if request.brief:
            return result
        names = ([vocabulary.words[token] for token in row] for row in tokens[b][n][: len(words)])
        return replace(
            result,
            posterior=None if posterior is None else maps(posterior),
            alternatives=[
                list(zip(*pair, strict=True)) for pair in zip(names, chances[b][n], strict=False)
            ],
            unknown=vocabulary.unknown(given),
        )

    counts = trace.mask.any(-1).sum(-1).tolist()
    return [[caption(b, n) for n in range(count)] for b, count in enumerate(counts)]


def _posterior(
    decoder: Decoder, cells: Tensor, tokens: Tensor, visible: Tensor | None
) -> Tensor | None:
    """A few images at a time, as each needs a row of logits for every cell."""
    if not isinstance(decoder, Votes):
        return None
    parts = zip(cells.split(8), tokens.split(8), strict=True)
    return torch.cat([Forcing(decoder, *part, visible).ballot().posterior.cpu() for part in parts])

"""From a request to `Caption`s: forced words, a region, the search, and each word's details."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from captioning.config.settings import Settings
from captioning.data.dataset import MAX_CAPTION_CHARACTERS
from captioning.data.vocabulary import END, Vocabulary
from captioning.encoders.tiles import Box, areas, overlaps
from captioning.inference.caption import Caption
from captioning.model.attention.readouts import GivenMaps, Readout, find_readout
from captioning.model.decoder import Decoder
from captioning.model.generate import beam_search, penalised_log_prob
from captioning.model.votes import Votes
from captioning.system.errors import CaptioningError

MAX_WORDS = 200  # that may be forced, unless the model writes longer captions itself


@dataclass(frozen=True)
class Steering:
    words: Sequence[str] = ()
    whole: bool = False  # the caption ends after them
    region: Box | None = None
    maps: np.ndarray | None = None  # (n, rows, columns), read for the first n words

    @classmethod
    def of(
        cls,
        vocabulary: Vocabulary,
        max_words: int,
        text: str | None,
        region: Any = None,
        whole: bool = False,
    ) -> "Steering":
        """From what a user gave, which is checked."""
        if not isinstance(text := text or "", str):
            raise CaptioningError(f"A caption cannot be {text!r}. Give its words as one string.")
        words = vocabulary.split(text[:MAX_CAPTION_CHARACTERS])
        if len(words) > (limit := max(MAX_WORDS, max_words)) or len(text) > MAX_CAPTION_CHARACTERS:
            raise CaptioningError(
                f"The text is over the limit of {limit} words, or of "
                f"{MAX_CAPTION_CHARACTERS:,} characters. Shorten it."
            )
        if whole and not words:
            raise CaptioningError(f'{text!r} has no words. Give a caption, such as "a dog runs".')
        return cls(words, whole, None if region is None else _checked(region))

    def tokens(self, vocabulary: Vocabulary) -> list[int]:
        known = vocabulary.ids(self.words)
        return [*known, END] if self.whole else known

    def with_maps(self, attention: Any, grid: Sequence[int]) -> "Steering":
        """With the user's map for each word, which is checked. None changes nothing."""
        if attention is None:
            return self
        shape = (len(self.words), *grid)
        try:
            given = attention.detach().cpu().float() if torch.is_tensor(attention) else attention
            maps = np.asarray(given, np.float32).copy()
        except (TypeError, ValueError) as error:
            raise CaptioningError(f"attention must be numbers, of shape {shape}.") from error
        if maps.shape != shape:
            raise CaptioningError(
                f"attention has shape {maps.shape}. Give {shape}: a map of the model's rows and "
                f"columns for each of these words: {' '.join(self.words)}."
            )
        if not np.isfinite(maps).all() or maps.min() < 0:
            raise CaptioningError(
                "attention has a negative, infinite or NaN weight. Give 0 or more."
            )
        return replace(self, maps=maps)

    def readout(self, name: str, device: torch.device) -> Readout:
        """The named read-out, for the words that have no map of their own."""
        if self.maps is None or not len(self.maps):
            return find_readout(name)
        return GivenMaps(
            torch.tensor(self.maps, device=device).flatten(1)[None], find_readout(name)
        )

    def visible(self, boxes: np.ndarray) -> Tensor | None:
        """(L,): the cells whose `boxes` the region covers at least half as well as any."""
        if self.region is None:
            return None
        covered = overlaps(boxes, self.region) / areas(boxes)
        return torch.from_numpy(covered >= covered.max() / 2 * (1 - 1e-9)).flatten()


def _checked(region: Any) -> Box:
    try:
        left, top, right, bottom = map(
            float, region.split(",") if isinstance(region, str) else region
        )
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    except (TypeError, ValueError, OverflowError):
        pass
    raise CaptioningError(
        f"The region cannot be {region!r}. Give its left, top, right and bottom as shares of the "
        "photograph, from 0 to 1: the lower left quarter is 0,0.5,0.5,1."
    )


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
    boxes: np.ndarray,
    images: Sequence[Any],
    request: Request,
) -> list[list[Caption]]:
    """Each image's best captions, from features (B, rows, columns, D) and the cells' `boxes`."""
    grid, cells, given = features.shape[1:3], features.flatten(1, 2), request.steering.words
    visible = request.steering.visible(boxes)
    found = beam_search(
        decoder,
        cells,
        request.steering.readout(request.readout, features.device),
        request.beam,
        max(settings.max_words, len(given) + ROOM if given else 0),
        settings.length_penalty,
        request.no_repeat,
        request.steering.tokens(vocabulary),
        visible,
        0 if request.brief else ALTERNATIVES,
    )
    trace, alternatives, log_probs = tree_map(lambda x: x[:, : request.top].cpu(), found)
    ranking, alpha = penalised_log_prob(trace, settings.length_penalty), trace.log_alpha.exp()
    if not request.brief:
        tokens, chances = alternatives.tolist(), log_probs.exp().tolist()
        posterior = _posterior(decoder, cells, trace.tokens, visible)

    def caption(b: int, n: int) -> Caption:
        words = [*given, *vocabulary.decode(trace.tokens[b, n, len(given) :].tolist())]

        def maps(x: Tensor) -> np.ndarray:
            return x[b, n, : len(words), : grid.numel()].unflatten(1, grid).numpy().copy()

        result = Caption(
            words,
            trace.log_prob[b, n].sum().item(),
            ranking[b, n].item(),
            maps(trace.weights),
            maps(alpha),
            request.readout,
            images[b],
            word_log_probs=trace.log_prob[b, n, : len(words)].numpy().copy(),
            tokenizer=vocabulary.tokenizer,
            boxes=boxes.copy(),
            picture_share=maps(trace.weights).sum((1, 2)) if decoder.sentinel else None,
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
            forced=len(given),
            visible=None if visible is None else visible.view(grid).numpy(),
        )

    counts = trace.mask.any(-1).sum(-1).tolist()
    return [[caption(b, n) for n in range(count)] for b, count in enumerate(counts)]


def _posterior(
    decoder: Decoder, cells: Tensor, tokens: Tensor, visible: Tensor | None
) -> Tensor | None:
    """A few images at a time, as each needs a row of logits for every cell."""
    if not isinstance(decoder, Votes) or decoder.has_own_step():
        return None
    parts = zip(cells.split(8), tokens.split(8), strict=True)
    return torch.cat([decoder.cell_log_probs(*part, 0, visible).posterior.cpu() for part in parts])

"""`Request`, which says how to caption, and the checks of the text, region and maps in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioning.data.dataset import MAX_CAPTION_CHARACTERS
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.tiles import Box, areas, overlaps
from captioning.model.attention.readouts import GivenMaps, Readout, find_readout
from captioning.system.errors import CaptioningError

MAX_WORDS = 200  # that may be forced, unless the model writes longer captions itself


@dataclass(frozen=True)
class Request:
    """One call's decoding options, already checked."""

    beam: int
    readout: str
    top: int = 1
    no_repeat: int | None = None  # None takes the model's own
    words: Sequence[str] = ()  # the caption starts with these
    whole: bool = False  # whether the caption also ends after them
    region: Box | None = None
    maps: np.ndarray | None = None  # (n, rows, columns), read for the first n words
    brief: bool = False  # skip alternatives, the posterior and novelty, which scores do not use

    def reader(self, device: torch.device) -> Readout:
        """The read-out to decode with: any given maps first, and then the named read-out."""
        named = find_readout(self.readout)
        if self.maps is None:
            return named
        return GivenMaps(torch.tensor(self.maps, device=device).flatten(1)[None], named)

    def visible(self, boxes: np.ndarray) -> Tensor | None:
        """A mask (L,) of the cells that may be attended to, or None if there is no region.

        A cell is visible if the region covers at least half as much of its box as of the
        best-covered box.
        """
        if self.region is None:
            return None
        covered = overlaps(boxes, self.region) / areas(boxes)
        return torch.from_numpy(covered >= covered.max() / 2 * (1 - 1e-9)).flatten()


def checked_words(text: Any, vocabulary: Vocabulary, max_words: int, whole: bool) -> list[str]:
    """Splits `text` into words. Raises if it is too long, or is a `whole` caption with none."""
    text = text or ""
    if not isinstance(text, str):
        raise CaptioningError(f"A caption cannot be {text!r}. Give its words as one string.")
    words = vocabulary.split(text[:MAX_CAPTION_CHARACTERS])
    limit = max(MAX_WORDS, max_words)
    if len(words) > limit or len(text) > MAX_CAPTION_CHARACTERS:
        raise CaptioningError(
            f"The text is over the limit of {limit} words, or of "
            f"{MAX_CAPTION_CHARACTERS:,} characters. Shorten it."
        )
    if whole and not words:
        raise CaptioningError(f'{text!r} has no words. Give a caption, such as "a dog runs".')
    return words


def checked_region(region: Any) -> Box:
    """Parses "left,top,right,bottom" or four numbers. Raises unless they make a box."""
    edges = region.split(",") if isinstance(region, str) else region
    try:
        left, top, right, bottom = map(float, edges)
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    except (TypeError, ValueError, OverflowError):
        pass
    raise CaptioningError(
        f"The region cannot be {region!r}. Give its left, top, right and bottom as shares of the "
        "photograph, from 0 to 1: the lower left quarter is 0,0.5,0.5,1."
    )


def checked_maps(attention: Any, words: Sequence[str], grid: Sequence[int]) -> np.ndarray:
    """Returns `attention` as an array. Raises unless it has a valid map for each word."""
    shape = (len(words), *grid)
    try:
        given = attention.detach().cpu().float() if torch.is_tensor(attention) else attention
        maps = np.asarray(given, np.float32).copy()
    except (TypeError, ValueError) as error:
        raise CaptioningError(f"attention must be numbers, of shape {shape}.") from error
    if maps.shape != shape:
        raise CaptioningError(
            f"attention has shape {maps.shape}. Give {shape}: a map of the model's rows and "
            f"columns for each of these words: {' '.join(words)}."
        )
    if not np.isfinite(maps).all() or maps.min() < 0:
        raise CaptioningError("attention has a negative, infinite or NaN weight. Give 0 or more.")
    return maps

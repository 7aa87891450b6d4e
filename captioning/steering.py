"""What a caller may impose on a caption: its first words, and the part of the picture it sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captioning.config import MAX_WORDS
from captioning.data.dataset import MAX_CAPTION_CHARACTERS
from captioning.data.vocabulary import Vocabulary
from captioning.errors import CaptioningError
from captioning.tokens import END

Region = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the picture


@dataclass(frozen=True)
class Steering:
    words: Sequence[str] = ()
    whole: bool = False  # the caption ends after them
    region: Region | None = None

    @classmethod
    def of(
        cls, vocabulary: Vocabulary, text: str | None, region: Any = None, whole: bool = False
    ) -> "Steering":
        """From what a user gave, which is checked."""
        if not isinstance(text := text or "", str):
            raise CaptioningError(f"A caption cannot be {text!r}. Give its words as one string.")
        words = vocabulary.split(text[:MAX_CAPTION_CHARACTERS])
        if len(words) > MAX_WORDS or len(text) > MAX_CAPTION_CHARACTERS:
            raise CaptioningError(
                f"The text is over the limit of {MAX_WORDS} words, or of "
                f"{MAX_CAPTION_CHARACTERS:,} characters. Shorten it."
            )
        if whole and not words:
            raise CaptioningError(f'{text!r} has no words. Give a caption, such as "a dog runs".')
        return cls(words, whole, None if region is None else _checked(region))

    def tokens(self, vocabulary: Vocabulary) -> list[int]:
        known = vocabulary.encode(self.words, len(self.words))
        return [*known, END] if self.whole else known

    def visible(self, rows: int, columns: int) -> Tensor | None:
        """(L,): the cells that the region covers at least half as well as it covers any."""
        if self.region is None:
            return None
        left, top, right, bottom = self.region
        covered = torch.outer(_overlap(top, bottom, rows), _overlap(left, right, columns))
        return (covered >= covered.max() / 2).flatten()


def _overlap(start: float, stop: float, cells: int) -> Tensor:
    return (torch.arange(cells + 1, dtype=torch.float64) / cells).clamp(start, stop).diff()


def _checked(region: Any) -> Region:
    try:
        left, top, right, bottom = map(
            float, region.split(",") if isinstance(region, str) else region
        )
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    except (TypeError, ValueError):
        pass
    raise CaptioningError(
        f"The region cannot be {region!r}. Give its left, top, right and bottom as shares of the "
        "photograph, from 0 to 1: the lower left quarter is 0,0.5,0.5,1."
    )

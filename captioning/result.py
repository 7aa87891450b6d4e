"""What captioning a photograph gives."""

import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from captioning.data.images import load_image
from captioning.data.text import detokenize
from captioning.errors import CaptioningError
from captioning.viz import overlays

MapName = Literal["attention", "posterior"]


@dataclass(frozen=True, eq=False)
class Caption:
    """A caption and where the model looked. It shows itself in a notebook."""

    words: list[str]
    log_prob: float
    score: float  # what the search ranks by: `log_prob` under the length penalty
    attention: np.ndarray = field(repr=False)  # (words, rows, columns): the weights that were read
    distribution: np.ndarray = field(repr=False)  # the same shape: what a hard model chose from
    readout: str
    image: Path | Image.Image = field(repr=False)
    top: list["Caption"] = field(default_factory=list, repr=False)  # the best few, this one first
    posterior: np.ndarray | None = field(default=None, repr=False)  # a map given the word
    unfamiliar: bool | None = None  # whether the picture is unlike the training ones, if known

    @property
    def text(self) -> str:
        return detokenize(self.words)

    @property
    def repeats(self) -> bool:
        """Whether a phrase of three words comes twice."""
        return self._fresh_share() < 1

    @property
    def confidence(self) -> float:
        """From 0 to 1: the geometric mean of the words' probabilities, less for a repetition."""
        return math.exp(self.log_prob / (len(self.words) + 1)) * self._fresh_share()

    def _fresh_share(self) -> float:
        phrases = [tuple(self.words[n : n + 3]) for n in range(len(self.words) - 2)]
        return len(set(phrases)) / len(phrases) if phrases else 1

    def overlay(self, columns: int = 6, *, map: MapName = "attention") -> Image.Image:
        """The photograph once per word: smooth for a weighted mean, marked for one cell."""
        return overlays.figure(self._drawing(map), columns)

    def save_gif(self, path: str | Path, *, map: MapName = "attention") -> None:
        """The overlay as an animation, a frame per word."""
        overlays.save_gif(Path(path), self._drawing(map))

    def _drawing(self, name: MapName) -> overlays.Drawing:
        photo = load_image(self.image, overlays.FRAME_SIDE)
        if name == "attention":
            hard = overlays.is_one_hot(self.attention)
            return overlays.Drawing(photo, self.words, self.attention, hard)
        if name != "posterior":
            raise CaptioningError(f"--map cannot be {name!r}. Choose from: attention, posterior.")
        if self.posterior is None:
            raise CaptioningError(
                "This model has the xu decoder, and only votes has a map after the word. Leave "
                "out --map posterior."
            )
        return overlays.Drawing(photo, self.words, self.posterior, False, "map after the word")

    def _repr_png_(self) -> bytes:
        self.overlay().save(content := io.BytesIO(), "PNG")
        return content.getvalue()

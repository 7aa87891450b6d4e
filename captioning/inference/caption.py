"""What captioning a photograph gives."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from captioning.config.options import Tokenizer
from captioning.data.images import load_image
from captioning.data.tokenizers import detokenize
from captioning.system import files
from captioning.system.errors import CaptioningError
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
    word_log_probs: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)  # (words,)
    # For each word, the likeliest few in its place, with their probabilities.
    alternatives: list[list[tuple[str, float]]] = field(default_factory=list, repr=False)
    unknown: list[str] = field(default_factory=list)  # given words that the model does not have
    tokenizer: Tokenizer = field(default="characters", repr=False)
    # With a sentinel, how much each word used the picture, from 0 to 1: the sum of its `attention`.
    picture_share: np.ndarray | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        return detokenize(self.words, self.tokenizer)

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

    def save_figure(
        self,
        path: str | Path,
        *,
        words: Sequence[str] = (),
        columns: int = 8,
        map: MapName = "attention",
    ) -> None:
        """The overlay as PDF, SVG or PNG, with real text. `words` chooses the panels."""
        kind = Path(path).suffix.lower().removeprefix(".")
        files.write_bytes(Path(path), figure({"": self}, kind, words, columns, map))

    def details(self) -> dict[str, Any]:
        """What is known of each word, as JSON holds it."""

        def listed(x: np.ndarray | None) -> Any:
            return None if x is None else x.tolist()

        arrays = ("word_log_probs", "attention", "distribution", "posterior", "picture_share")
        return {
            **{name: getattr(self, name) for name in ("log_prob", "words", "unknown")},
            **{name: listed(getattr(self, name)) for name in arrays},
            "alternatives": [dict(pairs) for pairs in self.alternatives],
        }

    def _drawing(self, name: MapName) -> overlays.Drawing:
        photo = load_image(self.image, overlays.FRAME_SIDE)
        if name == "attention":
            hard = overlays.is_one_hot(self.attention)
            return overlays.Drawing(photo, self.words, self.attention, hard)
        if name != "posterior":
            raise CaptioningError(f"--map cannot be {name!r}. Choose from: attention, posterior.")
        if self.posterior is None:
            raise CaptioningError(
                "This model's decoder has no map after the word; only votes has one. Leave "
                "out --map posterior."
            )
        return overlays.Drawing(photo, self.words, self.posterior, False, "map after the word")

    def _repr_png_(self) -> bytes:
        self.overlay().save(content := io.BytesIO(), "PNG")
        return content.getvalue()


def figure(
    captions: Mapping[str, Caption],
    kind: str,
    words: Sequence[str] = (),
    columns: int = 8,
    map: MapName = "attention",
) -> bytes:
    """Named captions of one photograph, a row for each. With `words`, only their panels."""
    from captioning.viz import figures  # matplotlib is slow to import

    chosen = " ".join([words] if isinstance(words, str) else words).lower().split()
    if absent := [w for w in chosen if not any(w in c.words for c in captions.values())]:
        texts = "; ".join(caption.text for caption in captions.values())
        raise CaptioningError(
            f"No caption has the word {absent[0]!r} ({texts}). Choose from their words, or "
            "impose a caption that has it."
        )
    rows = []
    for name, caption in captions.items():
        drawing = caption._drawing(map)
        kept = [n for n, word in enumerate(caption.words) if word in chosen or not chosen]
        drawing = drawing._replace(words=[caption.words[n] for n in kept], maps=drawing.maps[kept])
        rows.append((f"{name}: {caption.text}" if name else caption.text, drawing))
    return figures.render(rows, kind, columns)

"""What captioning a photograph gives."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from captioning.config.settings import Tokenizer
from captioning.data.images import PictureSource, load_image
from captioning.data.tokenizers import detokenize, scored, sentence
from captioning.encoders.tiles import grid_boxes
from captioning.system import files
from captioning.system.errors import CaptioningError
from captioning.viz import overlays
from captioning.viz.maps import Style

MapName = Literal["attention", "posterior"]
QUANTITIES = {"attention": "attention before the word", "posterior": "the map after the word"}


@dataclass(frozen=True, eq=False)
class Caption:
    """A caption and where the model looked. It shows itself in a notebook."""

    words: list[str]
    log_prob: float
    score: float  # what the search ranks by: `log_prob` under the length penalty
    attention: np.ndarray = field(repr=False)  # (words, rows, columns): the weights that were read
    distribution: np.ndarray = field(repr=False)  # the same shape: what a hard model chose from
    readout: str
    image: PictureSource = field(repr=False)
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
    forced: int = 0  # how many of the first words were given
    visible: np.ndarray | None = field(default=None, repr=False)  # the cells that a region kept
    moved: Sequence[int] = field(default=(), repr=False)  # words whose cell was chosen for them
    # (rows, columns, 4): each cell's left, top, right and bottom, as shares of the photograph.
    boxes: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)
    spellings: Mapping[str, str] = field(default_factory=dict, repr=False)  # such as tv: TV
    model: str = field(default="", repr=False)  # its name and kind, which head an overlay

    def __post_init__(self) -> None:
        if not self.boxes.size:
            object.__setattr__(self, "boxes", grid_boxes(*self.attention.shape[1:]))

    @property
    def text(self) -> str:
        return detokenize(self.words, self.tokenizer)

    @property
    def sentence(self) -> str:
        """As a person writes it: "A man's dog on a beach."."""
        return sentence(self.words, self.spellings)

    @property
    def scored_words(self) -> list[str]:
        """`words`, without the stops between sentences."""
        return scored(self.words, self.tokenizer)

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

    def overlay(
        self, columns: int = 6, *, map: MapName = "attention", style: Style = "heat"
    ) -> Image.Image:
        """The photograph once per word, with its map. A hard model's cell is outlined."""
        return overlays.figure(self.drawing(map, style), columns)

    def save_gif(
        self, path: str | Path, *, map: MapName = "attention", style: Style = "heat"
    ) -> None:
        """The overlay as an animation, a frame per word."""
        files.protect_inputs([path], [self.image])
        overlays.save_gif(Path(path), self.drawing(map, style))

    def save_figure(
        self,
        path: str | Path,
        *,
        words: Sequence[str] = (),
        columns: int = 8,
        map: MapName = "attention",
        style: Style = "heat",
    ) -> None:
        """The overlay as PDF, SVG or PNG, with real text. `words` chooses the panels."""
        from captioning.viz import figures  # matplotlib is slow to import

        files.protect_inputs([path], [self.image])
        row = f"{self.text} ({self.model})", self.drawing(map, style)
        figures.save_figure(Path(path), [row], columns, words)

    def details(self) -> dict[str, Any]:
        """What is known of each word, as JSON holds it."""

        def listed(x: np.ndarray | None) -> Any:
            return None if x is None else x.tolist()

        arrays = ("word_log_probs", "attention", "distribution", "posterior", "picture_share")
        return {
            **{name: getattr(self, name) for name in ("log_prob", "words", "unknown")},
            **{name: listed(getattr(self, name)) for name in arrays},
            "boxes": self.boxes.tolist(),
            "alternatives": [dict(pairs) for pairs in self.alternatives],
        }

    def drawing(self, map: str = "attention", style: Style = "heat") -> overlays.Drawing:
        """What overlays, figures and the explorer draw."""
        if map not in ("attention", "posterior"):
            raise CaptioningError(f"--map cannot be {map!r}. Choose from: attention, posterior.")
        if (weights := getattr(self, map)) is None:
            raise CaptioningError(
                "This model's decoder has no map after the word; only votes has one. Leave "
                "out --map posterior."
            )
        marks = dict.fromkeys(range(self.forced), "forced") | dict.fromkeys(self.moved, "moved")
        marks |= {n: "unknown" for n, word in enumerate(self.words) if word in self.unknown}
        notes = [
            self.forced
            and f"Forced: “{detokenize(self.words[: self.forced], self.tokenizer)}”.",
            self.unknown and f"Unknown to the model: {', '.join(self.unknown)}.",
            self.moved and "Moved: the cell was chosen for the model.",
            self.unfamiliar and "Warning: this picture is unlike those that it was trained on.",
        ]
        return overlays.Drawing(
            load_image(self.image, overlays.FRAME_SIDE),
            self.words,
            weights,
            hard=map == "attention" and self._chose_cells(),
            boxes=self.boxes,
            title=self.model,
            quantity=QUANTITIES[map],
            style=style,
            picture_share=None if self.picture_share is None else self.picture_share.tolist(),
            visible=self.visible,
            marks=marks,
            notes=[note for note in notes if isinstance(note, str)],
        )

    @property
    def reads_one_cell(self) -> bool:
        """Whether the model chose a single cell for each word, or else its sentinel."""
        return self.readout != "expected" and bool(np.isin(self.attention, (0, 1)).all())

    @property
    def unrepeatable_maps(self) -> np.ndarray | None:
        """`attention`, if leading the model through these words would not find the same cells."""
        sampled_or_moved = self.readout == "sample" or self.moved
        return self.attention if sampled_or_moved and self.reads_one_cell else None

    def _chose_cells(self) -> bool:
        """Whether each word read a few whole cells, and not a blend. Each head may choose one."""
        most = np.count_nonzero(self.attention, axis=(1, 2)).max(initial=0)
        return bool(most <= 1 or (self.readout != "expected" and most < self.attention[0].size))

    def _repr_png_(self) -> bytes:
        self.overlay().save(content := io.BytesIO(), "PNG")
        return content.getvalue()

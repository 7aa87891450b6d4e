"""`Caption`, the result of captioning a photograph."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image

from captioning.config.settings import Tokenizer
from captioning.data.images import PictureSource, load_image
from captioning.data.tokenizers import detokenize, full_stop, scored, sentence
from captioning.system import files, outputs
from captioning.system.errors import CaptioningError
from captioning.viz import overlays
from captioning.viz.maps import Style

MapName = Literal["attention", "posterior"]
QUANTITIES = {"attention": "attention before the word", "posterior": "the map after the word"}
BLENDS = ("expected", "marginal")  # read-outs that choose no cell, even if a region leaves one


@dataclass(frozen=True, eq=False, repr=False)
class Caption:
    """A caption and where the model looked. It shows itself in a notebook."""

    words: list[str]
    log_prob: float
    score: float  # what the search ranks by: `log_prob` under the length penalty
    word_log_probs: np.ndarray  # (words,)
    alternatives: list[list[tuple[str, float]]]  # the likeliest words at each position
    banned: list[list[str]]  # those of them that the search ruled out as repeats
    attention: np.ndarray  # (words, rows, columns): the weights that were read
    distribution: np.ndarray  # the same shape: the probabilities that a hard model chose by
    posterior: np.ndarray | None  # the same shape: the distribution over cells, given the word
    picture_share: np.ndarray | None  # with a sentinel, the sum of each word's `attention`
    boxes: np.ndarray  # (rows, columns, 4): left, top, right, bottom, as shares of the photograph
    visible: np.ndarray | None  # the cells that a region kept
    image: PictureSource
    unfamiliar: bool | None  # whether the picture is unlike the training ones, if known
    unknown: list[str]  # given words that the model does not have
    forced: int  # how many of the first words were given
    model: str  # its name and kind
    readout: str
    tokenizer: Tokenizer
    spellings: Mapping[str, str]  # words that are written with capitals, such as {"tv": "TV"}
    top: Sequence["Caption"] = ()  # the best few, this one first
    cut: bool = False  # whether decoding reached the length limit before the caption ended
    moved: Sequence[int] = ()  # positions of the words whose cell the user chose

    def __repr__(self) -> str:
        cut = ", cut=True" if self.cut else ""
        return f"Caption({self.text!r}, log_prob={self.log_prob:.2f}{cut})"

    @property
    def text(self) -> str:
        """The words joined into lower-case text, as they are scored."""
        return detokenize(self.words, self.tokenizer)

    @property
    def sentence(self) -> str:
        """With capitals and a full stop. A caption that was cut off ends in "..." instead."""
        written = sentence(self.words, self.spellings)
        return written.removesuffix(full_stop(self.text)) + "..." if self.cut else written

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
        """From 0 to 1: the geometric mean of the words' probabilities, lowered if it repeats."""
        return math.exp(self.log_prob / (len(self.words) + 1)) * self._fresh_share()

    def _fresh_share(self) -> float:
        """The share of its three-word phrases that are distinct."""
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
        outputs.refuse_foreign(path)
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
        outputs.refuse_foreign(path)
        row = f"{self.text} ({self.model})", self.drawing(map, style)
        figures.save_figure(Path(path), [row], columns, words)

    def details(self) -> dict[str, Any]:
        """The probabilities, alternatives and maps of each word, as plain lists for JSON."""
        maps = "attention", "distribution", "posterior"
        arrays = "word_log_probs", *maps, "picture_share", "boxes"
        return {
            **{name: getattr(self, name) for name in ("log_prob", "words", "unknown", "banned")},
            **{name: np.asarray(getattr(self, name)).tolist() for name in arrays},  # None stays
            "alternatives": [dict(pairs) for pairs in self.alternatives],
        }

    def drawing(self, map: str = "attention", style: Style = "heat") -> overlays.Drawing:
        """The maps with their labels and notes, for overlays, figures and the explorer."""
        if map not in get_args(MapName):
            raise CaptioningError(f"--map cannot be {map!r}. Choose from: attention, posterior.")
        weights = getattr(self, map)
        if weights is None:
            raise CaptioningError(
                "This model's decoder gives no posterior over cells, as the votes decoder does. "
                "Leave out --map posterior."
            )
        marks = dict.fromkeys(range(self.forced), "forced") | dict.fromkeys(self.moved, "moved")
        marks |= {n: "unknown" for n, word in enumerate(self.words) if word in self.unknown}
        if self.cut:
            marks[len(self.words) - 1] = "cut off"
        notes = [
            self.cut and "Cut off: the caption reached the model's length limit before it ended.",
            self.forced and f"Forced: “{detokenize(self.words[: self.forced], self.tokenizer)}”.",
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
        return self.readout not in BLENDS and bool(np.isin(self.attention, (0, 1)).all())

    @property
    def unrepeatable_maps(self) -> np.ndarray | None:
        """`attention` if its cells were sampled or moved, so that a second pass would differ."""
        sampled_or_moved = self.readout == "sample" or self.moved
        return self.attention if sampled_or_moved and self.reads_one_cell else None

    def _chose_cells(self) -> bool:
        """Whether each word read a few whole cells, and not a blend. Each head may choose one."""
        most = np.count_nonzero(self.attention, axis=(1, 2)).max(initial=0)
        return bool(most <= 1 or (self.readout not in BLENDS and most < self.attention[0].size))

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.overlay().save(content, "PNG")
        return content.getvalue()

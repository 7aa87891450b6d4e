"""Draws the paper's figure: the photograph once per word, with a map of where the model looked."""

import math
import numbers
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from captioning.system import files, outputs
from captioning.system.console import printable
from captioning.system.errors import CaptioningError
from captioning.viz import maps
from captioning.viz.fonts import font_for

PANEL_SIDE, FRAME_SIDE = 200, 400  # pixels along the longer side, in a grid and in a GIF
LABEL, LINE, GAP = 26, 17, 6  # pixels: height of a word, height of small text, space between panels
# What each method of `Captioner.attribute` measures, and its unit.
ATTRIBUTIONS = {
    "gradient": ("how fast the word's log-probability changes with a cell's pixels", ""),
    "occlusion": ("the log-probability that the word loses when a cell is greyed", " nats"),
    "integrated-gradients": ("a cell's share of the word's gain over a grey picture", " nats"),
}


class Panel(NamedTuple):
    picture: Image.Image
    word: str
    mark: str = ""  # beside the word
    footnote: str = ""  # under the picture


@dataclass(frozen=True, eq=False)
class Drawing:
    """A caption's attention maps, with everything needed to draw and label them."""

    photo: Image.Image
    words: Sequence[str]
    weights: np.ndarray  # (words, rows, columns); each map sums to 1 at most
    hard: bool  # if so, the cells that were read are outlined, and there is no heat map
    boxes: np.ndarray  # (rows, columns, 4)
    title: str = ""  # names the model
    quantity: str = "attention before the word"  # what the maps show, for the legend
    style: maps.Style = "heat"
    picture_share: Sequence[float] | None = (
        None  # with a sentinel, each word's weight on the picture
    )
    visible: np.ndarray | None = None  # (rows, columns): the cells that steering kept
    marks: Mapping[int, str] = field(default_factory=dict)  # word index -> a note, such as "forced"
    notes: Sequence[str] = ()  # further sentences for the legend
    peaks: Sequence[str] = ()  # each map's largest value as text, if it is not a percentage

    def __post_init__(self) -> None:
        styles = get_args(maps.Style)
        if self.style not in styles:
            raise CaptioningError(
                f"--style cannot be {self.style!r}. Choose from: {', '.join(styles)}."
            )

    def attributed(self, method: str, attribution: np.ndarray) -> "Drawing":
        """Returns a copy that draws the positive part of `attribution` (words, rows, columns)."""
        quantity, unit = ATTRIBUTIONS[method]
        positive = attribution.clip(min=0)
        totals = positive.sum((1, 2), keepdims=True)
        return replace(
            self,
            weights=positive / np.where(totals > 0, totals, 1),
            hard=False,
            quantity=f"{quantity} ({method})",
            picture_share=None,
            peaks=[f"{peak:.2g}{unit}" for peak in positive.max((1, 2))],
        )

    @property
    def has_colour_bar(self) -> bool:
        return self.style == "heat" and not self.hard

    @property
    def legend(self) -> str:
        scale = scale_text([self.boxes])
        sentences = [
            "Outline: what was read for the word."
            if self.hard
            else f"{'Colour' if self.has_colour_bar else 'Light'}: {self.quantity}, {scale}."
        ]
        if self.picture_share is not None:
            sentences.append("Picture: how much the word used it.")
        if self.visible is not None:
            kept = f"{self.visible.sum()} of {self.visible.size}"
            sentences.append(f"Steered to the {kept} cells in the blue outline.")
        return " ".join([*sentences, *self.notes])

    def panels(self, side: int, only: Sequence[str] = ()) -> Iterator[Panel]:
        """Yields the plain photograph, and then a panel for each word, or for those in `only`."""
        photo = maps.fit(self.photo, side)
        yield Panel(self._with_region(photo, maps.OPACITY), "photograph")
        paint = maps.heat if self.style == "heat" else maps.spotlight
        for n, (word, weights) in enumerate(zip(self.words, self.weights, strict=True)):
            if only and word not in only:
                continue
            if self.hard:
                read = self.boxes[weights > 0]  # outlined again, over the region's outline
                picture = maps.cells(self._with_region(maps.cells(photo, read)), read, shade=0)
            else:
                picture = self._with_region(paint(photo, weights, self.boxes))
            yield Panel(picture, word, self.marks.get(n, ""), self._footnote(n))

    def _with_region(self, picture: Image.Image, shade: float = 0) -> Image.Image:
        if self.visible is None:
            return picture
        return maps.cells(picture, self.boxes[self.visible], maps.REGION_COLOUR, shade)

    def _footnote(self, n: int) -> str:
        """Returns the text under word `n`. It gives the peak, as each map has its own scale."""
        if self.hard and not self.weights[n].any():
            return "looked nowhere"
        peak = self.peaks[n] if self.peaks else f"{self.weights[n].max():.0%}"
        parts = [] if self.hard else [f"peak {peak}"]
        if self.picture_share is not None:
            parts.append(f"picture {self.picture_share[n]:.0%}")
        return ", ".join(parts)


def scale_text(grids: Iterable[np.ndarray]) -> str:
    """Describes the colour scale, for a legend. `grids` holds each model's cell boxes."""
    tops = " or ".join(dict.fromkeys(f"{maps.lowest_top(boxes):.0%}" for boxes in grids))
    return f"from 0 to the top: the map's peak, or {tops} of the weight if that is more"


def check_columns(columns: int) -> None:
    if not isinstance(columns, numbers.Integral) or columns < 1:
        raise CaptioningError(f"There cannot be {columns!r} columns. Give a whole number from 1.")


def figure(drawing: Drawing, columns: int) -> Image.Image:
    check_columns(columns)
    return _annotated(grid(_tiles(drawing, PANEL_SIDE), columns), drawing)


def save_gif(path: Path, drawing: Drawing) -> None:
    frames = (_annotated(tile, drawing) for tile in _tiles(drawing, FRAME_SIDE))
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    with files.atomic(path) as temporary:
        animation = {"save_all": True, "append_images": rest, "duration": 700, "loop": 0}
        first.save(temporary, "GIF", comment=outputs.MARK, **animation)


def save_picture(path: Path, picture: Image.Image, **options: Any) -> None:
    with files.atomic(path) as temporary:
        picture.save(temporary, **options)


def same_size(pictures: Sequence[Image.Image]) -> list[Image.Image]:
    """Pads the pictures with white, on the right and below, until all have the same size."""
    width, height = (max(sides) for sides in zip(*(p.size for p in pictures), strict=True))
    return [
        ImageOps.expand(p, (0, 0, width - p.width, height - p.height), "white") for p in pictures
    ]


def grid(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    pictures = same_size(pictures)
    width, height = pictures[0].width + GAP, pictures[0].height + GAP
    columns = min(columns, len(pictures))
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (columns * width + GAP, rows * height + GAP), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (GAP + index % columns * width, GAP + index // columns * height))
    return sheet


def labelled(picture: Image.Image, text: str, footnote: str = "") -> Image.Image:
    """Writes `text` above the picture and `footnote` below it. Each shrinks to fit the width."""
    size = max(picture.width, 120), LABEL + picture.height + LINE * bool(footnote)
    page = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(page)
    page.paste(picture, ((page.width - picture.width) // 2, LABEL))
    for line, points, y in (printable(text), 17, LABEL / 2), (footnote, 12, page.height - LINE / 2):
        font = font_for(line, points)
        length = font.getlength(line)
        if length > page.width:
            font = font_for(line, max(6, int(points * page.width / length)))
        pen.text((page.width / 2, y), line, "black", font, anchor="mm")
    return page


def _tiles(drawing: Drawing, side: int) -> list[Image.Image]:
    return same_size(
        [
            labelled(picture, f"{word} ({mark})" if mark else word, footnote)
            for picture, word, mark, footnote in drawing.panels(side)
        ]
    )


def _annotated(picture: Image.Image, drawing: Drawing) -> Image.Image:
    """Adds the title above the picture, and the colour bar and the legend below it."""
    title = textwrap.wrap(printable(drawing.title), picture.width // 9)
    legend = textwrap.wrap(printable(drawing.legend), picture.width // 7)
    top, bottom = LABEL * len(title), LINE * (len(legend) + drawing.has_colour_bar) + GAP
    page = ImageOps.expand(picture, (0, top, 0, bottom), "white")
    pen = ImageDraw.Draw(page)
    for n, line in enumerate(title):
        pen.text((GAP, GAP + n * LABEL), line, "black", font_for(line, 15))
    below = top + picture.height
    if drawing.has_colour_bar:
        width = min(PANEL_SIDE, picture.width) - 60
        page.paste(maps.colour_bar(width, LINE - GAP), (GAP + 12, below + 2))
        pen.text((GAP + 16 + width, below), "top", "black", font_for("top", 12))
        legend.insert(0, "0")
    for n, line in enumerate(legend):
        pen.text((GAP, below + n * LINE), line, "black", font_for(line, 12))
    return page

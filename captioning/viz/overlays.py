"""The paper's figure: the photograph once per word, lit where the model looked."""

import math
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from captioning.system import files
from captioning.system.console import printable
from captioning.system.errors import CaptioningError
from captioning.viz.fonts import font_for

PANEL_SIDE, FRAME_SIDE = 200, 400  # pixels along the photograph's longer side
LABEL, GAP = 26, 6
MARKER = (255, 140, 0)
BRIGHT = 4  # a weight must be this many times the mean to get full light, so a flat map is dim


class Drawing(NamedTuple):
    photo: Image.Image
    words: Sequence[str]
    maps: np.ndarray  # (words, rows, columns)
    hard: bool  # whether each map is one cell
    title: str = "map before the word"  # over the first panel, which is the photograph alone

    @property
    def peaks(self) -> list[str]:
        """Each map's greatest weight, since each is lit by its own. One cell needs no number."""
        return ["" if self.hard else f"peak {m.max() / m.sum():.0%}" for m in self.maps]


def is_one_hot(maps: np.ndarray) -> bool:
    return bool((np.count_nonzero(maps, axis=(1, 2)) == 1).all())


def lit(photo: Image.Image, weights: np.ndarray, hard: bool) -> Image.Image:
    """`photo`, dimmed except where `weights` (rows, columns) lie."""
    rows, columns = weights.shape
    full = weights.max() if hard else max(weights.max(), BRIGHT * weights.mean())
    mask = Image.fromarray((255 * (weights / full)).astype(np.uint8))
    if hard:
        mask = mask.resize(photo.size, Image.Resampling.NEAREST)
    else:
        blur = ImageFilter.GaussianBlur((photo.width / columns / 6, photo.height / rows / 6))
        mask = mask.resize(photo.size, Image.Resampling.BICUBIC).filter(blur)
    glowing = photo if hard else Image.blend(photo, Image.new("RGB", photo.size, "white"), 0.25)
    picture = Image.composite(glowing, ImageEnhance.Brightness(photo).enhance(0.35), mask)
    if hard and (cell := mask.getbbox()):
        left, top, right, bottom = cell
        ImageDraw.Draw(picture).rectangle(
            (left, top, right - 1, bottom - 1), outline=MARKER, width=2
        )
    return picture


def check_columns(columns: int) -> None:
    if not isinstance(columns, numbers.Integral) or columns < 1:
        raise CaptioningError(f"There cannot be {columns!r} columns. Give a whole number from 1.")


def figure(drawing: Drawing, columns: int) -> Image.Image:
    check_columns(columns)
    return grid(_panels(drawing, PANEL_SIDE), columns)


def save_gif(path: Path, drawing: Drawing) -> None:
    frames = _panels(drawing, FRAME_SIDE)
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    with files.atomic(path) as temporary:
        first.save(temporary, "GIF", save_all=True, append_images=rest, duration=700, loop=0)


def save(path: Path, picture: Image.Image, **options: Any) -> None:
    with files.atomic(path) as temporary:
        picture.save(temporary, **options)


def same_size(pictures: Sequence[Image.Image]) -> list[Image.Image]:
    """Each picture at the top left of a white page that would hold any of them."""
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


def labelled(picture: Image.Image, text: str) -> Image.Image:
    """`picture` under a line of text, which shrinks to fit."""
    page = Image.new("RGB", (max(picture.width, 80), picture.height + LABEL), "white")
    page.paste(picture, ((page.width - picture.width) // 2, LABEL))
    font = font_for(text := printable(text), 17)
    if (length := font.getlength(text)) > page.width:
        font = font_for(text, max(6, int(17 * page.width / length)))
    ImageDraw.Draw(page).text((page.width / 2, LABEL / 2), text, "black", font, anchor="mm")
    return page


def _panels(drawing: Drawing, side: int) -> list[Image.Image]:
    photo, words, maps, hard, title = drawing
    scale = side / max(photo.size)
    photo = photo.resize((max(1, round(photo.width * scale)), max(1, round(photo.height * scale))))
    panels = [labelled(photo, title)]
    for word, weights, peak in zip(words, maps, drawing.peaks, strict=True):
        pen = ImageDraw.Draw(picture := lit(photo, weights, hard))
        corner, font = (photo.width - 4, photo.height - 3), font_for(peak, 12)
        pen.text(corner, peak, "white", font, "rd", stroke_width=1, stroke_fill="black")
        panels.append(labelled(picture, word))
    return panels

"""Draws overlays for a paper or a slide, a row for each model. PDF and SVG keep text as text."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from PIL import Image

from captioning.system import files
from captioning.system.console import printable
from captioning.system.errors import CaptioningError
from captioning.system.process import in_chunks
from captioning.viz import fonts, maps, overlays, plots

FORMATS = ("pdf", "svg", "png")
PIXELS = 320  # along a panel's longer side
# In inches: a panel's longer side, the space between panels, a line of text, a line of small text.
PANEL, GAP, LINE, SMALL_LINE = 1.25, 0.05, 0.2, 0.13
SMALL = 6.5  # points
MARK_COLOUR = "#a33a00"
Row = tuple[str, overlays.Drawing]  # a heading, and what is drawn under it


def check_format(kind: str) -> None:
    if kind not in FORMATS:
        raise CaptioningError(f"A figure cannot be a .{kind} file. Name it .pdf, .svg or .png.")


def format_of(path: Path) -> str:
    kind = path.suffix.lower().removeprefix(".")
    check_format(kind)
    return kind


def save_figure(
    path: Path, rows: Sequence[Row], columns: int = 8, words: Sequence[str] = ()
) -> None:
    files.write_bytes(path, render_figure(rows, format_of(path), columns, words))


def render_figure(
    rows: Sequence[Row], kind: str, columns: int = 8, words: Sequence[str] = ()
) -> bytes:
    """Returns a file of format `kind` with the drawings of one photograph, `columns` panels wide.

    If `words` are given, only their panels are drawn.
    """
    check_format(kind)
    overlays.check_columns(columns)
    only = " ".join([words] if isinstance(words, str) else words).lower().split()
    absent = [word for word in only if not any(word in drawing.words for _, drawing in rows)]
    if absent:
        texts = "; ".join(dict.fromkeys(" ".join(drawing.words) for _, drawing in rows))
        raise CaptioningError(
            f"No caption has the word {absent[0]!r} ({texts}). Choose from their words, or "
            "give a caption of your own that has it."
        )
    panels = [list(drawing.panels(PIXELS, only)) for _, drawing in rows]
    wide, high = (PANEL * side / PIXELS for side in panels[0][0].picture.size)
    across = max(wide, 0.9 * PANEL) + GAP
    width = max(min(columns, max(map(len, panels))) * across, 3)
    # On a figure of 1 by 1 inch, coordinates are inches. Saving enlarges it to fit what was drawn.
    page, y = Figure(figsize=(1, 1)), 0.0

    for (heading, drawing), row in zip(rows, panels, strict=True):
        for text in textwrap.wrap(heading, int(12 * width)):
            y -= LINE
            _write(page, 0, y, text, 10)
        for text in textwrap.wrap(drawing.legend, int(20 * width)):
            y -= SMALL_LINE
            _write(page, 0, y, text, SMALL)
        if drawing.has_colour_bar:
            y -= SMALL_LINE
            _write(page, 0, y, "0", SMALL)
            _place(page, maps.colour_bar(PIXELS, 20), 2 * GAP, y - 0.01, PANEL - 2 * GAP, 0.08)
            _write(page, PANEL + GAP, y, "top", SMALL)
        for line in in_chunks(row, columns):
            y -= LINE + GAP + high
            for column, panel in enumerate(line):
                _draw(page, panel, column * across, y, wide, high)
            y -= SMALL_LINE * any(panel.footnote for panel in line)
        y -= 2 * GAP
    return plots.render(page, kind, dpi=PIXELS / PANEL, bbox_inches="tight")


def _draw(
    page: Figure, panel: overlays.Panel, x: float, y: float, wide: float, high: float
) -> None:
    _place(page, panel.picture, x, y, wide, high)
    letters = len(panel.word) + len(panel.mark)
    word = _write(page, x, y + high + GAP, panel.word, min(9, max(4, 140 / letters)))
    if panel.mark:
        after = word.get_window_extent().x1 / page.dpi + GAP
        _write(page, after, y + high + GAP, panel.mark, SMALL).set_color(MARK_COLOUR)
    _write(page, x, y - SMALL_LINE + 0.02, panel.footnote, SMALL)


def _place(
    page: Figure, picture: Image.Image, x: float, y: float, wide: float, high: float
) -> None:
    axes = page.add_axes((x, y, wide, high))
    axes.imshow(picture, aspect="auto")
    axes.set_axis_off()


def _write(page: Figure, x: float, y: float, text: str, size: float) -> Text:
    text = printable(text)
    font = FontProperties(fname=fonts.path_for(text), size=size)
    return page.text(x, y, text, fontproperties=font, parse_math=False, va="baseline")

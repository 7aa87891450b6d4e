"""Overlays for a paper or a slide: models in rows, with real text in PDF and SVG."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from PIL import ImageOps

from captioning.system.console import printable
from captioning.system.errors import CaptioningError
from captioning.viz import fonts, overlays, plots

FORMATS = ("pdf", "svg", "png")
PIXELS = 320  # along a panel's longer side
PANEL, GAP, LINE = 1.25, 0.05, 0.2  # inches: that side, the space between panels, a line of text


def render(rows: Sequence[tuple[str, overlays.Drawing]], kind: str, columns: int = 8) -> bytes:
    """Each drawing under its heading. One with more panels than `columns` takes several lines."""
    if kind not in FORMATS:
        raise CaptioningError(f"A figure cannot be a .{kind} file. Name it .pdf, .svg or .png.")
    overlays.check_columns(columns)
    photo = ImageOps.contain(rows[0][1].photo, (PIXELS, PIXELS))
    wide, high = (PANEL * side / PIXELS for side in photo.size)
    across, down = max(wide, PANEL * 0.7) + GAP, high + LINE + GAP
    columns = min(columns, max(len(drawing.words) for _, drawing in rows) + 1)
    page = Figure(figsize=(1, 1))  # so that its unit is the inch; saving fits it to its content
    top = 0.0

    def write(x: float, y: float, text: str, size: int = 9, **style: Any) -> None:
        font = FontProperties(fname=fonts.path_for(text := printable(text)), size=size)
        page.text(x, y, text, fontproperties=font, parse_math=False, va="baseline", **style)

    for heading, drawing in rows:
        for line in textwrap.wrap(heading, int(12 * max(columns * across, 3))):
            write(0, (top := top - LINE), line, 10)
        looks = (overlays.lit(photo, weights, drawing.hard) for weights in drawing.maps)
        labels = zip([drawing.title, *drawing.words], ["", *drawing.peaks], strict=True)
        for number, (picture, (word, peak)) in enumerate(zip([photo, *looks], labels, strict=True)):
            x, y = number % columns * across, top - GAP - LINE - number // columns * down
            axes = page.add_axes((x, y - high, wide, high))
            axes.imshow(picture, aspect="auto")
            axes.set_axis_off()
            write(x, y + GAP, word, *((9,) if number else (6,)))
            write(x + wide - GAP, y - high + GAP, peak, 6, ha="right", color="white")
        top -= math.ceil((len(drawing.words) + 1) / columns) * down + 2 * GAP
    plots.write(page, content := io.BytesIO(), format=kind, dpi=PIXELS / PANEL, bbox_inches="tight")
    return content.getvalue()

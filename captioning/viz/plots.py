"""Plots, drawn without pyplot, so that they need no display."""

import io
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from captioning.system import files, outputs
from captioning.viz import fonts

# Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#7f7f7f", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# These keep lines distinct in greyscale. The three lists' lengths share no factor, so cycling
# through them together seldom repeats a combination.
DASHES, MARKERS = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))), "os^DvPX"
COLUMN, PHONE = 4.75, 3.5  # widths in inches; LaTeX's article class has lines of 4.77
Curves = Mapping[str, Sequence[tuple[str, Sequence[tuple[float, float]]]]]
Palette = Mapping[str, Mapping[str, Any]]  # each name's matplotlib line properties


def panels(count: int, width: float = COLUMN, height: float = 2.6) -> tuple[Figure, list[Axes]]:
    """Returns a figure, sized in inches, and its `count` axes side by side."""
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    size = 7 if width / count < 2 else 9
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.tick_params(labelsize=size)
        for text in (panel.title, panel.xaxis.label, panel.yaxis.label):
            text.set_fontsize(size)
    return figure, axes


def colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(COLOURS), strict=False))


def line_styles(names: Iterable[str]) -> Palette:
    looks = zip(colours(names).items(), cycle(DASHES), cycle(MARKERS), strict=False)
    return {
        name: {"color": colour, "linestyle": dashes, "marker": marker, "markersize": 3.5}
        for (name, colour), dashes, marker in looks
    }


def legend(figure: Figure, palette: Palette) -> None:
    """Adds a legend below the panels, and makes the figure taller to fit it."""
    width, height = figure.get_size_inches()
    letters = int((width - 0.8) / 0.085)  # that fit beside a line's sample
    names = [textwrap.wrap(name, letters) or [name] for name in palette]
    longest = max(len(line) for lines in names for line in lines)
    columns = max(1, int(width / (0.8 + 0.075 * longest)))
    figure.set_size_inches(width, height + 0.2 * math.ceil(sum(map(len, names)) / columns))
    handles = [Line2D([], [], **look) for look in palette.values()]
    box = figure.legend(
        handles,
        ["."] * len(palette),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        handlelength=3,
    )
    for text, lines in zip(box.get_texts(), names, strict=True):
        font = FontProperties(fname=fonts.path_for("".join(lines)), size=9)
        # Without parse_math, a $ in a name stays as it is.
        text.set(text="\n".join(lines), parse_math=False, fontproperties=font)


def learning_curves(curves: Curves, palette: Palette, width: float = COLUMN) -> Figure:
    """Plots a panel for each title in `curves`, with a line for each of its (arm, points)."""
    figure, axes = panels(len(curves), width, 2.6 if len(curves) == 1 else 1.8)
    for panel, (title, lines) in zip(axes, curves.items(), strict=True):
        for arm, points in lines:
            every = max(1, len(points) // 5)
            panel.plot(*zip(*points, strict=True), linewidth=1.2, markevery=every, **palette[arm])
        panel.set_xlabel("epoch")
        panel.title.set_text(title)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    legend(figure, {arm: palette[arm] for lines in curves.values() for arm, _ in lines})
    return figure


def score_by_size(
    points: Mapping[str, Sequence[tuple[int, float, float]]],
    palette: Palette,
    score_name: str = "CIDEr",
    width: float = COLUMN,
) -> Figure:
    """Plots each arm's (training images, score, margin), shifted so that no error bars overlap."""
    figure, (panel,) = panels(1, width)
    for index, (arm, series) in enumerate(points.items()):
        sizes, means, margins = zip(*sorted(series), strict=True)
        nudged = [size * 1.025 ** (index - (len(points) - 1) / 2) for size in sizes]
        panel.errorbar(nudged, means, margins, capsize=3, **palette[arm])
    ticks = sorted({size for series in points.values() for size, _, _ in series})
    panel.set(xscale="log", xlabel="training images", ylabel=f"{score_name}, 95% interval")
    panel.set_xticks(ticks, [f"{size:,}" for size in ticks])
    panel.minorticks_off()
    legend(figure, palette)
    return figure


def render(figure: Figure, kind: str, **options: Any) -> bytes:
    """Returns the figure as a PNG, PDF or SVG file, marked as this package's output.

    Its text can still be selected: a PDF has TrueType fonts, as publishers ask, and an SVG has
    text in place of outlines.
    """
    metadata = {"Software" if kind == "png" else "Creator": outputs.MARK}
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        figure.savefig(content, format=kind, metadata=metadata, **options)
    return content.getvalue()


def save_plot(figure: Figure, path: Path) -> None:
    files.write_bytes(path, render(figure, path.suffix[1:], dpi=200))

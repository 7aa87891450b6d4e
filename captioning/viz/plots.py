"""Plots, drawn without pyplot, so that they need no display."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from captioning import files

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#7f7f7f", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
Curve = Sequence[tuple[float, float]]


def panels(count: int, width: float = 4.4) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * count + 1.2, 3.4), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def colours(names: Iterable[str]) -> dict[str, str]:
    return {name: COLOURS[n % len(COLOURS)] for n, name in enumerate(dict.fromkeys(names))}


def legend(figure: Figure, palette: Mapping[str, str]) -> None:
    handles = [Line2D([], [], color=colour) for colour in palette.values()]
    box = figure.legend(handles, ["."] * len(palette), loc="outside right upper", frameon=False)
    for text, name in zip(box.get_texts(), palette, strict=True):
        text.set(text=name, parse_math=False)  # a name is never a formula, whatever it holds


def learning_curves(
    curves: Mapping[str, Sequence[tuple[str, Curve]]], palette: Mapping[str, str]
) -> Figure:
    """A panel for each title, and in it a line for each (arm, points)."""
    figure, axes = panels(len(curves), width=3.4)
    for panel, (title, lines) in zip(axes, curves.items(), strict=True):
        for arm, points in lines:
            marker = "o" if len(points) == 1 else ""
            panel.plot(*zip(*points, strict=True), color=palette[arm], linewidth=1.2, marker=marker)
        panel.set(xlabel="epoch", title=title)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, palette)
    return figure


def score_by_size(
    points: Mapping[str, Sequence[tuple[int, float, float]]], palette: Mapping[str, str]
) -> Figure:
    """Each arm's (training images, CIDEr, margin), nudged apart so that the bars can be seen."""
    figure, (panel,) = panels(1, width=5.5)
    for index, (arm, series) in enumerate(points.items()):
        sizes, means, margins = zip(*sorted(series), strict=True)
        nudged = [size * 1.025 ** (index - (len(points) - 1) / 2) for size in sizes]
        panel.errorbar(nudged, means, margins, color=palette[arm], marker="o", capsize=3)
    ticks = sorted({size for series in points.values() for size, _, _ in series})
    panel.set(xscale="log", xlabel="training images", ylabel="test CIDEr, with its 95% interval")
    panel.set_xticks(ticks, [f"{size:,}" for size in ticks])
    panel.minorticks_off()
    legend(figure, palette)
    return figure


def write(figure: Figure, target: Path | IO[bytes], **options: Any) -> None:
    """Text stays text: TrueType in PDF, as publishers ask, and not outlines in SVG."""
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        figure.savefig(target, **options)


def save(figure: Figure, path: Path) -> None:
    with files.atomic(path) as temporary:
        write(figure, temporary, dpi=200)

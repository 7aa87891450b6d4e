"""A study's plots: as wide as a paper's column, or as narrow as a phone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from captioning.comparison.results import Result
from captioning.comparison.study import ROWS
from captioning.viz import plots

CURVES = {
    "nll": "training loss per token",
    "val_cider": "validation CIDEr",
    "entropy": "attention entropy, nats",
}
Curves = dict[str, list[tuple[str, plots.Curve]]]


def palette(study: Mapping[str, Any]) -> dict[str, str]:
    return plots.colours(row["arm"] for row in study[ROWS])


def size_plot(study: Mapping[str, Any], width: float = plots.COLUMN) -> Figure:
    points = defaultdict(list)
    for row in study[ROWS]:
        cider = row["scores"]["cider"]
        points[row["arm"]].append((row["train_images"], cider["mean"], cider["margin"]))
    return plots.score_by_size(points, palette(study), width)


def curves(results: Sequence[Result], labels: Mapping[str, str]) -> Curves:
    """Of the runs at the largest size."""
    found: Curves = {title: [] for title in CURVES.values()}
    for result in (result for result in results if result.size == results[0].size):
        rows = result.run.metrics()
        per_epoch = rows[-1]["step"] / result.summary["epochs"]
        for row in rows:
            if "reward" in row:  # its likelihood is of the model's own captions
                del row["nll"]
        for key, title in CURVES.items():
            if points := [(row["step"] / per_epoch, row[key]) for row in rows if key in row]:
                found[title].append((labels[result.arm], points))
    return {title: lines for title, lines in found.items() if lines}


def has_sizes(results: Sequence[Result]) -> bool:
    parents = [result.parent for result in results]  # whose size is of other data
    return len({result.size for result in results if result not in parents}) > 1

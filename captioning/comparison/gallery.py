"""The photographs in a report: a gallery of attention maps, and a table of all captions.

Wherever a function takes `runs`, they are one run of each arm.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from captioning.comparison.finished import FinishedRun
from captioning.data.images import UnreadableImage, load_image
from captioning.data.tokenizers import detokenize
from captioning.encoders.tiles import Tiles, grid_boxes
from captioning.evaluation.metrics import CIDER
from captioning.system.console import printable
from captioning.viz import html, overlays
from captioning.viz.tables import Table

PER_SECTION = 6  # photographs under each heading of the gallery
IN_SHEET = 4  # photographs in side-by-side.png
PHOTO_SIDE, THUMBNAIL_SIDE = 420, 72


class View(NamedTuple):
    """One column of the gallery: a run's attention maps, or its posterior maps."""

    run: FinishedRun
    map: str  # "attention" or "posterior"
    hard: bool
    boxes: np.ndarray  # (rows, columns, 4)

    @property
    def title(self) -> str:
        return self.run.arm + (", after the word" if self.map == "posterior" else "")

    def weights(self, row: int) -> np.ndarray:
        """Returns the (words, rows, columns) maps of image number `row`.

        A run stores each map with a peak of 255. Here it sums to 1, less any sentinel's share.
        """
        image = self.run.images[row]
        stored = np.array(image[self.map], float, ndmin=3)
        shares = np.reshape(image["picture_share"] or 1, (-1, 1, 1))
        return shares * stored / stored.sum((1, 2), keepdims=True).clip(min=1)


def views(runs: Sequence[FinishedRun]) -> list[View]:
    return [
        View(run, name, run.settings.readout in ("argmax", "sample"), _cell_boxes(run))
        for run in runs
        for name in ("attention", "posterior")
        if name in run.images[0]
    ]


def _cell_boxes(run: FinishedRun) -> np.ndarray:
    settings = run.settings
    if settings.tiles and settings.grid:
        return Tiles(settings.tiles, settings.grid, settings.image_size).boxes()
    shapes = (np.shape(image["attention"])[1:] for image in run.images if image["words"])
    return grid_boxes(*next(shapes, (1, 1)))


def sections(runs: Sequence[FinishedRun]) -> dict[str, np.ndarray]:
    """Returns the indices of the images under each heading of the gallery.

    The largest disagreements are those between the first two arms.
    """
    cider = np.array([run.image_scores["cider"] for run in runs])
    orders = {
        "Drawn at random": np.random.default_rng(0).permutation(cider.shape[1]),
        "The largest disagreements": np.argsort(-np.ptp(cider[:2], axis=0), kind="stable"),
        "The worst cases": np.argsort(cider.sum(0), kind="stable"),
    }
    if len(runs) == 1:
        del orders["The largest disagreements"]
    return {title: rows[:PER_SECTION] for title, rows in orders.items()}


def sheet(runs: Sequence[FinishedRun]) -> Image.Image | None:
    """Draws the overlays of a few photographs in one picture, with a column for each model."""
    columns, figures = [view for view in views(runs) if view.map == "attention"], []
    for row in sections(runs)["Drawn at random"][:IN_SHEET]:
        for view in columns:
            image = view.run.images[row]
            photo = _photo(image, PHOTO_SIDE)
            if photo:
                drawing = overlays.Drawing(
                    photo,
                    image["words"],
                    view.weights(row),
                    view.hard,
                    view.boxes,
                    f"{view.title}: {view.run.settings.description}",
                    picture_share=image["picture_share"],
                )
                figures.append(overlays.figure(drawing, 5))
    return overlays.grid(figures, len(runs)) if figures else None


def _photo(image: Mapping[str, Any], side: int) -> Image.Image | None:
    try:
        return load_image(Path(image["path"]), side)
    except UnreadableImage:
        return None


def photo_uri(image: Mapping[str, Any], side: int = PHOTO_SIDE) -> str | None:
    photo = _photo(image, side)
    return html.photo_uri(photo, side) if photo else None


class Line(NamedTuple):
    """One photograph's row in the table of all captions."""

    name: str
    references: list[str]
    captions: list[tuple[str, float]]  # each arm's caption, with its CIDEr
    differences: list[float]  # in CIDEr, for each pair of arms


def subtractions(runs: Sequence[FinishedRun], baseline: str | None) -> list[tuple[int, int]]:
    """Pairs the first arm with each other arm. A pair (a, b) stands for a's score minus b's.

    A baseline is the one that is subtracted, as in the study's table of differences.
    """
    return [(n, 0) if runs[0].arm == baseline else (0, n) for n in range(1, len(runs))]


def lines(runs: Sequence[FinishedRun], pairs: Sequence[tuple[int, int]]) -> list[Line]:
    def line(*images: Mapping[str, Any]) -> Line:
        ciders = [100 * image["tally"][CIDER] for image in images]
        texts = (
            printable(detokenize(image["words"], run.settings.tokenizer))
            for run, image in zip(runs, images, strict=True)
        )
        return Line(
            printable(images[0]["name"]),
            [printable(text) for text in images[0]["references"]],
            list(zip(texts, ciders, strict=True)),
            [ciders[a] - ciders[b] for a, b in pairs],
        )

    return list(map(line, *(run.images for run in runs)))


def table(runs: Sequence[FinishedRun], pairs: Sequence[tuple[int, int]]) -> Table:
    """Returns the table of all captions, for images.csv."""
    most = max(len(image["references"]) for image in runs[0].images)
    header = ["image", *(f"{run.arm} {part}" for run in runs for part in ("caption", "CIDEr"))]
    header += [f"{runs[a].arm} - {runs[b].arm}" for a, b in pairs]
    header += [f"reference {n + 1}" for n in range(most)]
    rows = [
        [
            line.name,
            *(field for text, cider in line.captions for field in (text, f"{cider:.1f}")),
            *(f"{difference:z.1f}" for difference in line.differences),
            *line.references,
            *[""] * (most - len(line.references)),
        ]
        for line in lines(runs, pairs)
    ]
    return Table(header, rows)

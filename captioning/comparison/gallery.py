"""The photographs in a report: a gallery of attention maps, and a table of all captions.

Wherever a function takes `runs`, they are one run of each arm.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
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
MOST_DISAGREEMENTS = 36  # shared among the pairs of arms, to keep the page small
IN_SHEET = 4  # photographs in side-by-side.png
PHOTO_SIDE, THUMBNAIL_SIDE = 420, 72
Pair = tuple[int, int]  # (a, b) stands for arm a's score minus arm b's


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


def sections(
    runs: Sequence[FinishedRun], disagreeing: Sequence[list[int]] = ()
) -> dict[str, list[int]]:
    """Returns the indices of the images under each heading of the gallery.

    `disagreeing` has the images of each pair of arms. They all go under one heading, where the page
    shows a pair at a time.
    """
    cider = np.array([run.image_scores["cider"] for run in runs])
    orders: dict[str, Iterable[Any]] = {
        "Drawn at random": np.random.default_rng(0).permutation(cider.shape[1])[:PER_SECTION],
        "The largest disagreements": itertools.chain(*disagreeing),
        "The worst cases": np.argsort(cider.sum(0), kind="stable")[:PER_SECTION],
    }
    found = {title: list(dict.fromkeys(map(int, rows))) for title, rows in orders.items()}
    return {title: rows for title, rows in found.items() if rows}


def disagreements(runs: Sequence[FinishedRun], pairs: Sequence[Pair]) -> list[list[int]]:
    """Returns, for each pair of arms, the images whose CIDEr differs most between the two."""
    count = np.clip(MOST_DISAGREEMENTS // max(len(pairs), 1), 1, PER_SECTION)
    gaps = (runs[a].image_scores["cider"] - runs[b].image_scores["cider"] for a, b in pairs)
    return [np.argsort(-abs(gap), kind="stable")[:count].tolist() for gap in gaps]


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


def subtractions(runs: Sequence[FinishedRun], baseline: str | None) -> list[Pair]:
    """Returns every pair of arms. A baseline is first among `runs`, and is the one subtracted."""
    pairs = itertools.combinations(range(len(runs)), 2)
    return [(b, a) if runs[a].arm == baseline else (a, b) for a, b in pairs]


def lines(runs: Sequence[FinishedRun]) -> list[Line]:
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
        )

    return list(map(line, *(run.images for run in runs)))


def table(runs: Sequence[FinishedRun], pairs: Sequence[Pair]) -> Table:
    """Returns the table of all captions, for images.csv."""
    most = max(len(image["references"]) for image in runs[0].images)
    header = ["image", *(f"{run.arm} {part}" for run in runs for part in ("caption", "CIDEr"))]
    header += [f"{runs[a].arm} - {runs[b].arm}" for a, b in pairs]
    header += [f"reference {n + 1}" for n in range(most)]
    rows = [
        [
            line.name,
            *(field for text, cider in line.captions for field in (text, f"{cider:.1f}")),
            *(f"{line.captions[a][1] - line.captions[b][1]:z.1f}" for a, b in pairs),
            *line.references,
            *[""] * (most - len(line.references)),
        ]
        for line in lines(runs)
    ]
    return Table(header, rows)

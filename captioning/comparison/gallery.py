"""The test images in a report: a gallery of attention maps, and a table of all captions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from captioning.comparison.results import FinishedRun
from captioning.data.images import UnreadableImage, load_image
from captioning.data.tokenizers import detokenize
from captioning.encoders.tiles import Tiles, grid_boxes
from captioning.evaluation.metrics import CIDER
from captioning.system.console import printable, progress
from captioning.viz import html, overlays
from captioning.viz.tables import Table

PER_SECTION = 6
DRAWN = 4  # images in the sheet
PHOTO_SIDE, THUMBNAIL_SIDE = 420, 72


def sections(
    pair: Sequence[FinishedRun], labels: Mapping[str, str]
) -> dict[str, list[dict[str, Any]]]:
    cider = np.array([[image["tally"][CIDER] for image in result.images] for result in pair])
    orders = {
        "Drawn at random": _at_random(pair),
        "The largest disagreements": np.argsort(-np.ptp(cider, axis=0), kind="stable"),
        "The worst cases": np.argsort(cider.sum(0), kind="stable"),
    }
    if len(pair) == 1:
        del orders["The largest disagreements"]
    return {
        title: [_card(pair, row, labels) for row in rows[:PER_SECTION]]
        for title, rows in orders.items()
    }


def sheet(pair: Sequence[FinishedRun], labels: Mapping[str, str]) -> Image.Image | None:
    """A few images' overlays in one picture, with a column for each model."""
    figures = []
    for row in _at_random(pair)[:DRAWN]:
        for result in pair:
            if photo := _photo(image := result.images[row], PHOTO_SIDE):
                drawing = overlays.Drawing(
                    photo,
                    image["words"],
                    _weights(image),
                    _is_hard(result),
                    cell_boxes(result),
                    picture_share=image.get("picture_share"),
                )
                figures.append(overlays.labelled(overlays.figure(drawing, 5), labels[result.arm]))
    return overlays.grid(figures, len(pair)) if figures else None


def cell_boxes(result: FinishedRun) -> np.ndarray:
    """(rows, columns, 4)."""
    if (settings := result.settings).tiles and settings.grid:
        return Tiles(settings.tiles, settings.grid, settings.image_size).boxes()
    shapes = (np.shape(image["attention"])[1:] for image in result.images if image["words"])
    return grid_boxes(*next(shapes, (1, 1)))


def _weights(image: Mapping[str, Any]) -> np.ndarray:
    """A run stores each map with a peak of 255. This scales it back to its share of the picture."""
    stored = np.array(image["attention"], float, ndmin=3)
    shares = np.reshape(image.get("picture_share") or 1, (-1, 1, 1))
    return shares * stored / stored.sum((1, 2), keepdims=True).clip(min=1)


def _at_random(pair: Sequence[FinishedRun]) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(pair[0].images))


def _is_hard(result: FinishedRun) -> bool:
    return result.summary["test"]["readout"] in ("argmax", "sample")


def _name(image: Mapping[str, Any]) -> str:
    return printable(image.get("name") or Path(image["path"]).name)


def _photo(image: Mapping[str, Any], side: int) -> Image.Image | None:
    try:
        return load_image(Path(image["path"]), side)
    except UnreadableImage:
        return None


def _photo_uri(image: Mapping[str, Any], side: int) -> str | None:
    photo = _photo(image, side)
    return html.photo_uri(photo, side) if photo else None


def _card(pair: Sequence[FinishedRun], row: int, labels: Mapping[str, str]) -> dict[str, Any]:
    def side(result: FinishedRun) -> dict[str, Any]:
        image = result.images[row]
        shares = image.get("picture_share") or [None] * len(image["words"])
        weights = _weights(image).round(4).tolist()
        return {
            "arm": labels[result.arm],
            "hard": _is_hard(result),
            "cider": 100 * image["tally"][CIDER],
            "words": list(zip(image["words"], weights, shares, strict=False)),
        }

    first = pair[0].images[row]
    return {
        "name": _name(first),
        "photo": _photo_uri(first, PHOTO_SIDE),
        "references": first["references"],
        "sides": [side(result) for result in pair],
    }


def thumbnails(result: FinishedRun) -> list[str | None]:
    images = progress(result.images, "Making thumbnails", "image")
    return [_photo_uri(image, THUMBNAIL_SIDE) for image in images]


class Line(NamedTuple):
    name: str
    references: list[str]
    captions: list[tuple[str, float]]  # for each arm, with its CIDEr

    def difference(self, first: int, second: int) -> float:
        return self.captions[first][1] - self.captions[second][1]


def subtractions(results: Sequence[FinishedRun], baseline: str | None) -> list[tuple[int, int]]:
    """The first arm against each other, the same way round as in the study's differences."""
    return [(n, 0) if results[0].arm == baseline else (0, n) for n in range(1, len(results))]


def lines(results: Sequence[FinishedRun]) -> list[Line]:
    return [
        Line(
            _name(images[0]),
            [printable(text) for text in images[0]["references"]],
            [
                (printable(detokenize(x["words"], r.settings.tokenizer)), 100 * x["tally"][CIDER])
                for r, x in zip(results, images, strict=True)
            ],
        )
        for images in zip(*(result.images for result in results), strict=True)
    ]


def table(results: Sequence[FinishedRun], baseline: str | None) -> Table:
    arms, pairs = [result.arm for result in results], subtractions(results, baseline)
    found = lines(results)
    most = max(len(line.references) for line in found)
    header = ["image", *(f"{arm} {part}" for arm in arms for part in ("caption", "CIDEr"))]
    header += [f"{arms[a]} - {arms[b]}" for a, b in pairs]
    header += [f"reference {n + 1}" for n in range(most)]
    rows = [
        [
            line.name,
            *(field for text, cider in line.captions for field in (text, f"{cider:.1f}")),
            *(f"{line.difference(*pair):z.1f}" for pair in pairs),
            *line.references,
            *[""] * (most - len(line.references)),
        ]
        for line in found
    ]
    return Table(header, rows)

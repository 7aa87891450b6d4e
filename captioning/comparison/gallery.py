"""The test images in a report: a gallery of attention maps, and a table of all captions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from captioning.comparison.results import Result
from captioning.data.images import UnreadableImage, load_image
from captioning.data.tokenizers import detokenize
from captioning.evaluation.metrics import CIDER
from captioning.system.console import printable
from captioning.viz import html, overlays
from captioning.viz.tables import Table

PER_SECTION = 6
DRAWN = 4


def sections(pair: Sequence[Result], labels: Mapping[str, str]) -> dict[str, list[dict[str, Any]]]:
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


def sheet(pair: Sequence[Result], labels: Mapping[str, str]) -> Image.Image | None:
    """A few images' overlays in one picture, with a column for each model."""
    figures = []
    for row in _at_random(pair)[:DRAWN]:
        for result in pair:
            image = result.images[row]
            if photo := _photo(image):
                maps = np.array(image["attention"])
                drawing = overlays.Drawing(photo, image["words"], maps, _is_hard(result))
                figure = overlays.figure(drawing, 5)
                figures.append(overlays.labelled(figure, labels[result.arm]))
    return overlays.grid(figures, len(pair)) if figures else None


def _at_random(pair: Sequence[Result]) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(pair[0].images))


def _is_hard(result: Result) -> bool:
    return result.settings.attention in ("hard", "random") and result.settings.readout != "expected"


def _photo(image: dict[str, Any]) -> Image.Image | None:
    try:
        return load_image(Path(image["path"]), html.PHOTO_SIDE)
    except UnreadableImage:
        return None


def _card(pair: Sequence[Result], row: int, labels: Mapping[str, str]) -> dict[str, Any]:
    images = [result.images[row] for result in pair]
    photo = _photo(images[0])
    return {
        "name": images[0].get("name") or Path(images[0]["path"]).name,
        "photo": photo and html.photo_uri(photo),
        "references": images[0]["references"],
        "sides": [
            {
                "arm": labels[result.arm],
                "hard": _is_hard(result),
                "cider": 100 * image["tally"][CIDER],
                "words": list(zip(image["words"], image["attention"], strict=True)),
            }
            for result, image in zip(pair, images, strict=True)
        ],
    }


class Line(NamedTuple):
    name: str
    references: list[str]
    captions: list[tuple[str, float]]  # for each arm, with its CIDEr

    @property
    def gains(self) -> list[float]:
        """Of each later arm over the first."""
        return [cider - self.captions[0][1] for _, cider in self.captions[1:]]


def lines(results: Sequence[Result]) -> list[Line]:
    return [
        Line(
            printable(images[0].get("name") or Path(images[0]["path"]).name),
            [printable(text) for text in images[0]["references"]],
            [
                (printable(detokenize(x["words"], r.settings.tokenizer)), 100 * x["tally"][CIDER])
                for r, x in zip(results, images, strict=True)
            ],
        )
        for images in zip(*(result.images for result in results), strict=True)
    ]


def table(results: Sequence[Result], labels: Mapping[str, str]) -> Table:
    first, *later = arms = [labels[result.arm] for result in results]
    found = lines(results)
    most = max(len(line.references) for line in found)
    header = ["image", *(f"{arm} {part}" for arm in arms for part in ("caption", "CIDEr"))]
    header += [f"{arm} - {first}" for arm in later] + [f"reference {n + 1}" for n in range(most)]
    rows = [
        [
            line.name,
            *(field for text, cider in line.captions for field in (text, f"{cider:.1f}")),
            *(f"{gain:.1f}" for gain in line.gains),
            *line.references,
            *[""] * (most - len(line.references)),
        ]
        for line in found
    ]
    return Table(header, rows)

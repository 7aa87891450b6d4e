"""Every test image, with each arm's caption and score."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from captioning.comparison.results import Result
from captioning.console import printable
from captioning.data.tokenizers import detokenize
from captioning.evaluation.metrics import CIDER
from captioning.viz.tables import Table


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

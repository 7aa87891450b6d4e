"""What the study keeps of each run: every test caption with its scores, and a summary."""

import csv
import gzip
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from captioning.system import files
from experiments.conditions import Conditions
from experiments.trials import Row

READOUTS = {  # as the tables name them
    "argmax": "one cell",
    "sample": "one cell",
    "expected": "expected context",
    "marginal": "marginal",
}
COLUMNS = ("arm", "seed", "readout", "image_id", "caption", "cider", "bleu4")


def conditions_of(run: Row) -> Conditions:
    """Returns the data and the settings that an entry of runs.json was trained with."""
    return {
        "format_version": run["format_version"],
        "data": run["provenance"]["data"],
        "settings": run["settings"],
    }


class Results:
    """A study's result files: captions.csv.gz and runs.json, in one folder.

    runs.json is written last, so the captions of a run that it does not list are ignored.
    BLEU is not a mean over images, so the `bleu4` column holds each image's jackknife
    pseudo-value. The mean of those is the BLEU-4 of the whole split.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.runs_file, self.captions_file = folder / "runs.json", folder / "captions.csv.gz"
        self.runs: list[Row] = files.read_json(self.runs_file) if self.runs_file.exists() else []

    @cached_property
    def captions(self) -> list[Row]:
        if not self.runs:
            return []
        return [
            row for row in read_rows(self.captions_file) if self.has(row["arm"], int(row["seed"]))
        ]

    def has(self, arm: str, seed: int) -> bool:
        return any(run["arm"] == arm and run["seed"] == seed for run in self.runs)

    def add(self, run: Row, captions: list[Row]) -> None:
        self.captions.extend(captions)
        self.captions.sort(key=lambda row: (row["arm"], int(row["seed"])))
        write_rows(self.captions_file, COLUMNS, self.captions)
        self.runs = sorted([*self.runs, run], key=lambda run: (run["arm"], run["seed"]))
        files.write_json(self.runs_file, self.runs)

    def scores(self, metric: str) -> dict[tuple[str, str], np.ndarray]:
        return by_arm(self.captions, metric)


def by_arm(rows: Iterable[Row], metric: str) -> dict[tuple[str, str], np.ndarray]:
    """Returns (seeds, images) scores for each arm and read-out, all in one order of images."""
    found: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: str(row["image_id"])):
        seeds = found[row["arm"], row["readout"]]
        seeds.setdefault(int(row["seed"]), []).append(float(row[metric]))
    return {key: np.array([x[seed] for seed in sorted(x)]) for key, x in found.items()}


def read_rows(file: Path) -> list[Row]:
    with gzip.open(file, "rt", encoding="utf-8", newline="") as text:
        return list(csv.DictReader(text))


def write_rows(file: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Writes a .csv.gz file. It has no time stamp, so the same rows give the same bytes."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    files.write_bytes(file, gzip.compress(text.getvalue().encode(), mtime=0))

"""Tests several models' maps on one data set, for the table in docs/faithfulness.md.

    python -m experiments.faithfulness path/to/coco-wide soft=runs/coco-wide-soft --limit 40

Each model's scores, faithfulness and steering are added to the results file, under its name.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tyro

import captioning
from captioning.cli import guarded
from captioning.system import files
from captioning.viz.tables import Table
from experiments import steering

RESULTS = Path(__file__).parent / "results" / "faithfulness.json"
TESTS = {
    "A tenth is grey, by attention, nats": ("deletion", "attention"),
    "By gradient": ("deletion", "gradient"),
    "At random": ("deletion", "random"),
    "Attention less random, paired": ("attention_over", "random"),
    "All but a tenth is grey, by attention": ("insertion", "attention"),
    "The same at random": ("insertion", "random"),
    "A uniform map": ("replaced_map", "uniform"),
    "A shuffled map": ("replaced_map", "shuffled"),
    "Another photograph's map": ("replaced_map", "other_image"),
    "Another photograph's first state": ("swapped", "first_state"),
    "Another photograph's cells": ("swapped", "cells"),
    "Outside the top cell's box": ("box", "outside"),
    "Agreement with the gradient": ("agreement", "gradient"),
    "With occlusion, on a quarter of the images": ("agreement", "occlusion"),
    "With integrated gradients, on those": ("agreement", "integrated-gradients"),
}


def _column(model: Mapping[str, Any]) -> dict[str, str]:
    scores, tests = model["scores"], model["faithfulness"]["kinds"]["object"]
    sources = [tests["sources"][name]["mean"] for name in ("cells", "first_state", "sentence")]
    return {
        f"CIDEr, on {scores['images']:,} images": f"{scores['cider']:.1f}",
        "Mass in box, on the references": f"{scores['grounding']['references']['mass']:.2f}",
        "Object words tested, and images": f"{tests['words']}, {model['faithfulness']['images']}",
        **{
            title: "{mean:z.2f} ± {margin:.2f}".format_map(tests[test][variant])
            for title, (test, variant) in TESTS.items()
        },
        "Probability from the cells, first state and sentence": ", ".join(
            f"{part / sum(sources):.0%}" for part in sources
        ),
    }


def table(results: Mapping[str, Any], names: Sequence[str]) -> Table:
    columns = [_column(results[name]) for name in names]
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    return Table(["on the test split", *names], rows)


def main(data: str, models: list[str], /, limit: int = 40, steered: int = 200) -> None:
    """Each of `models` is NAME=MODEL. `limit` images are tested, and `steered` are steered."""
    for given in models:
        name, _, model = given.partition("=")
        found = {
            "scores": captioning.evaluate(model, data=data),
            "faithfulness": captioning.faithfulness(model, data=data, limit=limit),
            "steering": steering.measure(model, data, "test", steered),
        }
        files.write_json(RESULTS, files.read_json(RESULTS) | {name: found}, indent=None)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

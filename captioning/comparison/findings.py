"""A study's summary in words and tables."""

from collections.abc import Mapping
from typing import Any

from captioning.comparison.study import FAITHFULNESS, ROWS
from captioning.evaluation.metrics import METRICS
from captioning.viz.tables import Table

Study = Mapping[str, Any]
SETUP = ("training images", "seeds", "beam", "reads")  # columns that are often the same throughout
READS = {"expected": "weighted mean", "argmax": "likeliest cell", "sample": "sampled cell"}


def tables(study: Study) -> dict[str, Table]:
    return {
        "scores": scores_table(study),
        "differences": differences(study),
        "grounding": grounding_table(study),
        "grounding-references": grounding_table(study, "references"),
        "movement": movement_table(study),
        "faithfulness": faithfulness_table(study),
        "captions": captions(study),
        "cost": cost(study),
    }


def headline(study: Study) -> Mapping[str, Any]:
    """The difference to lead with: soft's from hard, or else the first. Empty if there is none."""
    pairs = study["differences"]
    usual = [pair for pair in pairs if (pair["first"], pair["second"]) == ("soft", "hard")]
    return next(iter(usual or pairs), {})


def verdict(study: Study) -> str:
    """One sentence on the headline."""
    if len(study.get(ROWS, ())) == 1:
        (row,) = study[ROWS]
        return f"{row['arm']} has a CIDEr of {interval(row['scores']['cider'])}."
    if not (pair := headline(study)):
        return "No two arms share a training size, so there is nothing to compare."
    ahead, behind = pair["first"], pair["second"]
    if pair["mean"] < 0:
        ahead, behind = behind, ahead
    gap = f"{abs(pair['mean']):.1f} ± {pair['margin']:.1f} CIDEr"
    setting = f"With {pair['train_images']:,} training images"
    seeds = f"{_seeds(pair)} seeds" if max(pair["seeds"]) > 1 else "one seed"
    if min(pair["seeds"]) == 1:
        seeds += ": another seed could reverse this"
    if pair["clear"]:
        return f"{setting}, {ahead} beats {behind} by {gap} ({seeds})."
    return (
        f"{setting} there is no clear difference between {pair['first']} and {pair['second']}: "
        f"{ahead} is ahead by {gap} ({seeds})."
    )


def _seeds(pair: Mapping[str, Any]) -> str:
    return " and ".join(map(str, dict.fromkeys(pair["seeds"])))


def method(study: Study) -> str:
    text = (
        f"Scores are x100, on the {study['test_images']:,} test images, from free-running "
        "decoding. ± is a 95% interval that counts the noise of the seeds and of the test images."
    )
    if any(len(row["seeds"]) == 1 for row in study[ROWS]):
        text += " Where there is one seed it leaves out the seeds' noise, and is too narrow."
    return text


def interval(estimate: Mapping[str, float], sign: str = "", digits: int = 1) -> str:
    return f"{estimate['mean']:{sign}z.{digits}f} ± {estimate['margin']:.{digits}f}"


def _name(row: Mapping[str, Any]) -> list[str]:
    return [row["arm"], f"{row['train_images']:,}"]


def number(record: Mapping[str, Any], key: str, digits: int) -> str:
    return f"{record[key]:.{digits}f}" if key in record else "n/a"


def scores_table(study: Study, plain: bool = True) -> Table:
    """`plain` says in words what each model reads, in place of its read-out's name."""
    metrics, reads = ("bleu1", "bleu4", "rouge_l", "cider"), READS if plain else {}
    setup = [*SETUP[:-1], "reads" if plain else "read-out"]
    return Table(
        ["model", *setup, *(METRICS[m] for m in metrics)],
        [
            [*_name(row), str(len(row["seeds"])), str(row["beam"])]
            + [reads.get(row["readout"], row["readout"])]
            + [interval(row["scores"][metric]) for metric in metrics]
            for row in study[ROWS]
        ],
    )


def differences(study: Study) -> Table:
    def finding(pair: Mapping[str, Any]) -> str:
        ahead = pair["first" if pair["mean"] > 0 else "second"]
        return f"{ahead} is better" if pair["clear"] else "no clear difference"

    return Table(
        ["pair", "training images", "seeds", "CIDEr difference", "finding"],
        [
            [
                f"{p['first']} − {p['second']}",
                f"{p['train_images']:,}",
                _seeds(p),
                interval(p, "+"),
                finding(p),
            ]
            for p in study["differences"]
        ],
    )


def grounding_table(study: Study, words: str = "generated") -> Table:
    """`words` is "generated" or "references". There are no rows where the data has no boxes."""
    keys = ("mass", "uniform", "peak", "centre", "swap")
    return Table(
        [
            "model",
            "training images",
            "mass in box",
            "uniform",
            "peak in box",
            "centre cell",
            "swap test",
        ],
        [
            [*_name(row), *(number(row["grounding"][words], key, 2) for key in keys)]
            for row in study[ROWS]
            if "grounding" in row
        ],
    )


def movement_table(study: Study) -> Table:
    return Table(
        ["model", "training images", "cells read in a caption", "never leaves one cell, %"],
        [
            [*_name(row), number(row, "cells_read", 1), number(row, "one_cell", 1)]
            for row in study[ROWS]
            if "cells_read" in row
        ],
    )


def faithfulness_table(study: Study) -> Table:
    def figures(found: Mapping[str, Any]) -> list[str]:
        own = (found.get(f"{test}_{variant}") for test, variant in FAITHFULNESS)
        texts = (interval(x, digits=2) if x else "n/a" for x in own)
        return [str(found["seeds"]), f"{found['images']:,}", *texts]

    return Table(
        ["model", "training images", "seeds", "images", *FAITHFULNESS.values()],
        [[*_name(r), *figures(r["faithfulness"])] for r in study[ROWS] if "faithfulness" in r],
    )


def captions(study: Study) -> Table:
    keys = {"distinct": "distinct captions, %", "chair_i": "invented objects (CHAIR), %"}
    keys |= {"objects_right": "every object right, %", "meteor": "METEOR"}
    keys = {key: title for key, title in keys.items() if any(key in row for row in study[ROWS])}
    rows = [[*_name(row), *(number(row, key, 1) for key in keys)] for row in study[ROWS]]
    return Table(["model", "training images", *keys.values()], rows)


def cost(study: Study) -> Table:
    return Table(
        ["model", "training images", "parameters", "epochs", "best epoch", "minutes of training"],
        [
            [
                *_name(row),
                f"{row['parameters']:,}",
                f"{row['epochs']:.1f}",
                f"{row['best_epoch']:.1f}",
                f"{row['seconds'] / 60:.1f}",
            ]
            for row in study[ROWS]
        ],
    )

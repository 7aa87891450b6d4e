"""Turns a study's numbers into tables and sentences, which name arms by their short labels."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from captioning.comparison.finished import SPLIT_NAMES
from captioning.comparison.study import FAITHFULNESS, ROWS
from captioning.evaluation.metrics import METRICS
from captioning.system.console import printable
from captioning.viz.tables import NUMBER, Table, figure_text

Study = Mapping[str, Any]
Row = Mapping[str, Any]
# In LaTeX, each of these columns becomes a note under the table if all rows have the same value.
SETUP = ("split", "training images", "read-out", "seeds", "beam")
# The table of settings always shows these, even if all arms share them.
PARTS = ("attention", "decoder", "estimator", "readout")

# For each table: the key of a figure in the study's rows, and the title of its column.
SCORES = {"seeds": "seeds", "beam": "beam"}
SCORES |= {name: METRICS[name] for name in ("bleu1", "bleu4", "rouge_l", "cider")}
GROUNDING = {
    "words": "words",
    "mass": "mass in box",
    "uniform": "uniform",
    "peak": "peak in box",
    "centre": "centre cell",
    "pairs": "pairs",
    "swap": "swap test",
}
MOVEMENT = {"cells_read": "cells read in a caption", "one_cell": "never leaves one cell, %"}
TESTS = {"seeds": "seeds", "images": "images"}
TESTS |= {"_".join(key): title for key, title in FAITHFULNESS.items()}
CAPTIONS = {
    "distinct": "distinct captions, %",
    "chair_i": "invented objects (CHAIR), %",
    "objects_right": "every object right, %",
    "meteor": "METEOR",
}
COST = {
    "parameters": "parameters",
    "epochs": "epochs",
    "best_epoch": "best epoch",
    "minutes": "minutes of training",
}


def tables(study: Study) -> dict[str, Table]:
    """Returns all tables by name. A table for which the study has no figures has no rows."""

    def grounding(kind: str) -> Table:
        return _by_model(study, GROUNDING, lambda row: row.get("grounding", {}).get(kind, {}), 2)

    key = [[label, printable(arm)] for arm, label in study["labels"].items() if label != arm]
    scores = _by_model(study, SCORES, lambda r: r | r["scores"] | {"seeds": len(r["seeds"])})
    return {
        "settings": _settings(study),
        "key": Table(["label", "stands for"], key),
        "scores": _with_split(scores, study),
        "differences": _with_split(_differences(study), study),
        "grounding": grounding("generated"),
        "grounding-references": grounding("references"),
        "movement": _by_model(study, MOVEMENT),
        "faithfulness": _by_model(study, TESTS, lambda row: row.get("faithfulness", {}), 2),
        "captions": _by_model(study, CAPTIONS),
        "cost": _by_model(study, COST, lambda row: row | {"minutes": row["seconds"] / 60}),
    }


def _with_split(table: Table, study: Study) -> Table:
    """Adds a column to validation scores, so that an exported table cannot pass for test scores."""
    if study["split"] == "test":
        return table
    first, *others = table.header
    return Table([first, "split", *others], [[name, "val", *rest] for name, *rest in table.rows])


def _by_model(
    study: Study, titles: Mapping[str, str], figures: Callable[[Any], Row] = dict, digits: int = 1
) -> Table:
    """Returns a table with a row for each arm and training size, and the columns in `titles`.

    `figures` picks the table's figures out of a study's row. Empty rows and columns are left out.
    """
    rows = [(row, figures(row)) for row in study[ROWS]]
    rows = [(row, own) for row, own in rows if own.keys() & titles]
    keys = [key for key in titles if any(key in own for _, own in rows)]
    return Table(
        ["model", "training images", "read-out", *(titles[key] for key in keys)],
        [
            [study["labels"][row["arm"]], f"{row['train_images']:,}", row["readout"]]
            + [figure_text(own.get(key), digits) for key in keys]
            for row, own in rows
        ],
    )


def _settings(study: Study) -> Table:
    """Returns a column for each arm, with its parts and every setting in which two arms differ."""
    labels, rows = study["labels"], study[ROWS]
    parts = {x: {arm: [r[x] for r in rows if r["arm"] == arm] for arm in labels} for x in PARTS}
    settings = parts | study["settings"] | {"estimator": parts["estimator"]}
    return Table(
        ["setting", *labels.values()],
        [
            [name.replace("_", "-"), *(listed(values[arm], " or ") for arm in labels)]
            for name, values in settings.items()
        ],
    )


def listed(values: Iterable[Any], joint: str) -> str:
    """Joins the values into one text, in which a repeated value appears once."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):  # a setting that takes several values
            return ", ".join(map(printable, value)) or "none"
        return "n/a" if value is None else printable(value)

    return joint.join(dict.fromkeys(map(text, values)))


def _differences(study: Study) -> Table:
    """Returns a row for each pair of arms. Seeds are not paired, so each arm has its own SD."""
    several_seeds = any(max(pair["seeds"]) > 1 for pair in study["differences"])

    def fields(pair: Row) -> list[str]:
        first, second = (study["labels"][pair[side]] for side in ("first", "second"))
        finding = f"{first if pair['mean'] > 0 else second} is better"
        if 1 in pair["seeds"]:
            finding += ", but with one seed; another could reverse this"
        return [
            f"{first} − {second}",
            f"{pair['train_images']:,}",
            *(listed(pair[name], " and ") for name in ("readouts", "seeds")),
            figure_text(pair, sign="+"),
            *([" and ".join(map(figure_text, pair["sds"]))] if several_seeds else []),
            finding if pair["clear"] else "no clear difference",
        ]

    header = ["pair", "training images", "read-out", "seeds", "CIDEr difference"]
    header += ["each arm's SD", "finding"] if several_seeds else ["finding"]
    return Table(header, [fields(pair) for pair in study["differences"]])


def note_under(table: Table, study: Study) -> str:
    """Returns what ± and SD mean in an exported table, which is read without the page."""
    fields = [field for row in table.rows for field in row]
    has_margins = any(NUMBER.fullmatch(field) and "±" in field for field in fields)
    return _about_margins(study) if has_margins else ""


def method(study: Study) -> str:
    """Returns the sentences that say what the scores were measured on, and what ± and SD mean."""
    split = study["split"]
    text = (
        f"Scores are x100, for the captions that each model writes for the "
        f"{study[f'{split}_images']:,} {SPLIT_NAMES[split]} images. {_about_margins(study)}"
    )
    if split == "val":
        text += " Each run's best epoch was chosen on these images, so its score is a little high."
    return text


def _about_margins(study: Study) -> str:
    seeds = [len(row["seeds"]) for row in study[ROWS]]
    text = (
        "± is a 95% interval for the mean, which allows for chance in both the seeds and the "
        "choice of images."
    )
    if min(seeds) == 1:
        text += " With one seed it allows for the images alone, and may be too narrow."
    if max(seeds) > 1:
        text += " SD is the standard deviation of the score over the seeds."
    return text

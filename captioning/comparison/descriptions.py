"""Describes each arm of a report by what sets it apart from the others."""

from statistics import multimode
from typing import Any

from captioning.comparison.findings import PARTS, Row, Study, listed
from captioning.comparison.study import ROWS
from captioning.config.settings import flag
from captioning.training.conflicts import OF_HARD


def describe(study: Study) -> dict[str, str]:
    """Returns sentences on each arm. Its `PARTS` are left out, as the page always states those."""
    labels = study["labels"]
    rows = {row["arm"]: row for row in reversed(study[ROWS])}  # each at its largest size
    unusual = _unusual_values(study, rows)

    def identity(arm: str) -> list[Any]:
        return [*(rows[arm][part] for part in PARTS), *unusual[arm]]

    descriptions = {}
    for arm, row in rows.items():
        sentences = []
        if row["started_from"]:
            sentences.append(f"It was fine-tuned from {labels[row['started_from']]}.")
        if unusual[arm]:
            sentences.append(f"It is set apart by {', '.join(unusual[arm])}.")
        twins = [labels[x] for x in labels if x != arm and identity(x) == identity(arm)]
        if twins:
            seeds = f"seed{'s' * (len(row['seeds']) > 1)} {listed(row['seeds'], ', ')}"
            sentences.append(
                f"It has the same settings as {' and '.join(twins)}, and was trained on "
                f"{row['train_images']:,} images with {seeds}."
            )
        descriptions[arm] = " ".join(sentences)
    return descriptions


def _unusual_values(study: Study, rows: dict[str, Row]) -> dict[str, list[str]]:
    """Returns each arm's settings, such as "--lr 0.1", whose value is not the commonest one."""
    values_of = {
        flag(name): {
            arm: listed(own, " or ")
            for arm, own in values.items()
            if rows[arm]["attention"] == "hard" or name not in OF_HARD
        }
        for name, values in study["settings"].items()
        if name not in PARTS
    }
    for module in sorted({module for row in rows.values() for module in row["plugins"]}):
        values_of[f"the code of {module}, with the hash"] = {
            arm: row["plugins"][module][:8] for arm, row in rows.items() if module in row["plugins"]
        }
    unusual: dict[str, list[str]] = {arm: [] for arm in rows}
    for name, values in values_of.items():
        commonest = multimode(values.values())
        for arm, value in values.items():
            if [value] != commonest:
                unusual[arm].append(f"{name} {value}")
    return unusual

"""Arms' names, made short enough for a table or a legend."""

from collections.abc import Iterable, Mapping
from typing import Any

from captioning.comparison.results import ORDER
from captioning.comparison.study import ROWS
from captioning.console import printable
from captioning.viz.tables import Table

LONGEST = 24


def short_labels(arms: Iterable[str]) -> dict[str, str]:
    """A long name loses the settings that all arms share. If that is not enough, it is cut."""
    words = {arm: arm.split("-") for arm in arms}
    shared = set.intersection(*map(set, words.values())) - set(ORDER)
    labels: dict[str, str] = {}
    for number, arm in enumerate(words, 1):
        label = arm if len(arm) <= LONGEST else "-".join(w for w in words[arm] if w not in shared)
        label = " ".join(printable(label).split())
        if not 0 < len(label) <= LONGEST or label in {*labels.values(), *(words.keys() - {arm})}:
            label = f"{(label or printable(arm))[: LONGEST - 6].rstrip(' -')}… ({number})"
        labels[arm] = label
    return labels


def relabelled(study: Mapping[str, Any], labels: Mapping[str, str]) -> dict[str, Any]:
    return {
        **study,
        "baseline": labels.get(study["baseline"]),
        ROWS: [row | {"arm": labels[row["arm"]]} for row in study[ROWS]],
        "differences": [
            pair | {side: labels[pair[side]] for side in ("first", "second")}
            for pair in study["differences"]
        ],
    }


def key(labels: Mapping[str, str]) -> Table:
    rows = [[label, printable(arm)] for arm, label in labels.items() if label != arm]
    return Table(["label", "stands for"], rows)

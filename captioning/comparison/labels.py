"""The labels by which a report's tables and plots name its arms."""

import re
from collections.abc import Iterable

from captioning.comparison.results import ORDER
from captioning.config.settings import TABLE
from captioning.system.console import printable

LONGEST = 24  # characters in a name that is its own label
# One part of a run's name. A flag of several words is one part, and a number stays with its word.
FLAGS = "|".join(sorted((name.replace("_", "-") for name in TABLE), key=len, reverse=True))
PART = re.compile(rf"(?:no-)?(?:{FLAGS})?[^-]*(?:-[\d.]+(?=-|$))*")


def short_labels(arms: Iterable[str]) -> dict[str, str]:
    """Returns a distinct label for each arm's name. The report has a key to the labels.

    A long name loses the parts that all arms share. What is left sets it apart, so it is never cut.
    """
    parts = {arm: list(filter(None, PART.findall(arm))) for arm in arms}
    shared = set.intersection(*map(set, parts.values())) - set(ORDER)
    labels: dict[str, str] = {}
    for number, arm in enumerate(parts, 1):
        own = "-".join(part for part in parts[arm] if part not in shared)
        is_shortened = shared and len(arm) > LONGEST and own and own not in parts
        label = " ".join(printable(own if is_shortened else arm).split())
        labels[arm] = f"{label} ({number})" if not label or label in labels.values() else label
    return labels

"""Runs pooled into arms and reduced to a JSON-ready summary, with short labels for the arms."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from captioning.comparison.results import ORDER, FinishedRun
from captioning.evaluation import statistics
from captioning.runs.naming import source_name
from captioning.system.console import printable
from captioning.viz.tables import Table

ROWS = "cells"  # the released key of a study's rows, one for each arm and size
GROUNDING = ("mass", "uniform", "peak", "centre", "swap")
FAITHFULNESS = {
    ("deletion", "attention"): "grey by attention",
    ("deletion", "gradient"): "by gradient",
    ("deletion", "random"): "at random",
    ("replaced_map", "shuffled"): "shuffled map",
    ("swapped", "first_state"): "other first state",
    ("box", "outside"): "outside the box",
}


def pool_runs(results: Sequence[FinishedRun], baseline: str | None = None) -> dict[str, Any]:
    groups: dict[tuple[int, str], list[FinishedRun]] = defaultdict(list)
    for result in results:
        groups[result.size, result.arm].append(result)
    matches = list(itertools.combinations(groups, 2))
    if baseline:
        matches = [(a, b) for a, b in itertools.permutations(groups, 2) if a[1] != b[1] == baseline]
    return {
        "baseline": baseline or None,
        "data": source_name(results[0].settings),
        "test_images": len(results[0].images),
        ROWS: [_row(runs) for runs in groups.values()],
        "differences": [
            _difference(groups[a], groups[b])
            for a, b in matches
            if _comparable(groups[a], groups[b])
        ],
    }


def _comparable(first: Sequence[FinishedRun], second: Sequence[FinishedRun]) -> bool:
    """Whether two arms had as many training images, or one was fine-tuned from the other."""
    tuned = any(a.parent is b or b.parent is a for a in first for b in second)
    return tuned or first[0].size == second[0].size


def _row(runs: Sequence[FinishedRun]) -> dict[str, Any]:
    first, tests = runs[0], [run.summary["test"] for run in runs]
    row = {
        "arm": first.arm,
        "train_images": first.size,
        "seeds": [run.settings.seed for run in runs],
        "beam": tests[0]["beam"],
        "readout": tests[0]["readout"],
        "scores": {
            name: statistics.interval([run.measured[name] for run in runs])._asdict()
            for name in first.measured
        },
        "cider_by_seed": [test["cider"] for test in tests],
        "parameters": first.summary["parameters"],
        **_means([run.summary for run in runs], ("seconds", "epochs", "best_epoch", "val_cider")),
        **_means(tests, ("meteor", "distinct", "chair_i", "objects_right")),
        **_means(tests, ("cells_read", "one_cell")),
    }
    if all("grounding" in test for test in tests):
        row["grounding"] = {
            kind: _means([test["grounding"][kind] for test in tests], GROUNDING)
            for kind in tests[0]["grounding"]
        }
    if tested := [record for run in runs if (record := run.record("faithfulness"))]:
        row["faithfulness"] = _faithfulness(tested)
    return row


def _faithfulness(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The object words' figures, over the seeds that were tested. A margin needs two images."""
    pooled: dict[str, Any] = {
        "images": min(record["images"] for record in records),
        "seeds": len(records),
    }
    for test, variant in FAITHFULNESS:
        figures = [r["kinds"]["object"][test][variant] for r in records if "object" in r["kinds"]]
        if figures := [figure for figure in figures if figure["margin"] is not None]:
            images = float(np.mean([figure["margin"] for figure in figures]))
            mean, seeds = statistics.interval([[figure["mean"]] for figure in figures])
            pooled[f"{test}_{variant}"] = {"mean": mean, "margin": math.hypot(seeds, images)}
    return pooled


def _means(records: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, float]:
    columns = {key: [record.get(key) for record in records] for key in keys}
    return {
        key: float(np.mean(np.array(values)))
        for key, values in columns.items()
        if None not in values
    }


def _difference(first: Sequence[FinishedRun], second: Sequence[FinishedRun]) -> dict[str, Any]:
    found = statistics.interval(
        *([run.measured["cider"] for run in side] for side in (first, second))
    )
    names = {"first": first[0].arm, "second": second[0].arm, "train_images": first[0].size}
    return names | found._asdict() | {"clear": found.clear, "seeds": [len(first), len(second)]}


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

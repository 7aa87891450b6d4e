"""Pools the runs of each arm over their seeds, into the numbers that study.json holds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from captioning.comparison.finished import FinishedRun
from captioning.comparison.results import ORDER
from captioning.evaluation.statistics import interval, seed_deviation
from captioning.runs.models import shareable
from captioning.runs.naming import source_name
from captioning.system.console import printable

ROWS = "cells"  # the key under which a study has a row for each arm and training size
LONGEST = 24  # characters in an arm's label
FEWEST = 30  # a grounding figure that rests on fewer words or pairs is left out
GROUNDING = {"words": ("mass", "uniform", "peak", "centre"), "pairs": ("swap",)}
FAITHFULNESS = {
    ("deletion", "attention"): "grey by attention",
    ("deletion", "gradient"): "by gradient",
    ("deletion", "random"): "at random",
    ("replaced_map", "shuffled"): "shuffled map",
    ("swapped", "first_state"): "other first state",
    ("box", "outside"): "outside the box",
}
Arm = Sequence[FinishedRun]  # the runs of one arm at one training size


def pool_runs(results: Sequence[FinishedRun], baseline: str | None = None) -> dict[str, Any]:
    """Returns the study: each arm's scores, and the differences between arms.

    Every pair of arms is compared. With a `baseline`, each other arm is compared with it alone.
    """
    arms: dict[tuple[int, str], list[FinishedRun]] = defaultdict(list)
    for result in results:
        arms[result.size, result.arm].append(result)
    pairs = list(itertools.combinations(arms, 2))
    if baseline:
        pairs = [(a, b) for a, b in itertools.permutations(arms, 2) if a[1] != b[1] == baseline]
    return {
        "baseline": baseline,
        "data": source_name(results[0].settings),
        "split": results[0].split,
        f"{results[0].split}_images": len(results[0].images),
        "labels": short_labels(result.arm for result in results),
        "settings": _differing_settings(results),
        ROWS: [_row(runs) for runs in arms.values()],
        "differences": [
            _difference(arms[a], arms[b]) for a, b in pairs if _comparable(arms[a], arms[b])
        ],
    }


def _differing_settings(results: Sequence[FinishedRun]) -> dict[str, dict[str, list[Any]]]:
    """Returns each setting in which any two runs differ, with the values that each arm has."""
    differing = {name for r in results for name in r.settings.differences(results[0].settings)}
    found: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    for result in results:
        for name, value in shareable(result.settings, remember=False)["config"].items():
            if name in differing - {"seed", "train_images"}:
                values = found[name].setdefault(result.arm, [])
                values += [] if value in values else [value]
    return dict(found)


def _row(runs: Arm) -> dict[str, Any]:
    """Returns one arm's figures at one training size, averaged over its seeds."""
    first, scores = runs[0], [run.scores for run in runs]
    row = {
        "arm": first.arm,
        "train_images": first.size,
        "seeds": [run.settings.seed for run in runs],
        "attention": first.settings.attention,
        "decoder": first.settings.decoder,
        "estimator": first.settings.estimator if first.settings.attention == "hard" else None,
        "readout": scores[0]["readout"],
        "beam": scores[0]["beam"],
        "scores": {
            name: _score([run.image_scores[name] for run in runs]) for name in first.image_scores
        },
        "cider_by_seed": [own["cider"] for own in scores],
        "parameters": first.summary["parameters"],
        **_means([run.summary for run in runs], ("seconds", "epochs", "best_epoch", "val_cider")),
        **_means(scores, ("meteor", "distinct", "chair_i", "objects_right")),
        **_means(scores, ("cells_read", "one_cell")),
    }
    if all("grounding" in own for own in scores):
        row["grounding"] = {
            kind: _grounding([own["grounding"][kind] for own in scores])
            for kind in scores[0]["grounding"]
        }
    tested = list(filter(None, (run.record("faithfulness") for run in runs)))
    if tested:
        row["faithfulness"] = _faithfulness(tested)
    return row


def _score(by_seed: Sequence[np.ndarray]) -> dict[str, float | None]:
    """Returns a score's mean, the margin of its 95% interval, and its deviation over seeds."""
    return interval(by_seed)._asdict() | {"sd": seed_deviation(by_seed)}


def _means(records: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, float]:
    """Returns the mean over `records` of each of the `keys` that they all have."""
    shared = [key for key in keys if all(key in record for record in records)]
    return {key: float(np.mean([record[key] for record in records])) for key in shared}


def _grounding(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Averages the seeds' grounding figures. Each count is the lowest of any seed."""
    pooled: dict[str, Any] = {}
    for unit, keys in GROUNDING.items():
        pooled[unit] = min(record.get(unit, 0) for record in records)
        pooled |= _means(records, keys) if pooled[unit] >= FEWEST else dict.fromkeys(keys)
    return pooled


def _faithfulness(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Averages the figures for words that name objects, over the seeds that were tested.

    A figure from a single image has no margin, and is left out.
    """
    pooled = {"seeds": len(records), "images": min(record["images"] for record in records)}
    for test, variant in FAITHFULNESS:
        figures = [r["kinds"]["object"][test][variant] for r in records if "object" in r["kinds"]]
        figures = [figure for figure in figures if figure["margin"] is not None]
        if figures:
            by_seed = [[figure["mean"]] for figure in figures]
            mean, seeds = interval(by_seed)
            images = np.mean([figure["margin"] for figure in figures])
            pooled[f"{test}_{variant}"] = {
                "mean": mean,
                "margin": math.hypot(seeds, images),
                "sd": seed_deviation(by_seed),
            }
    return pooled


def _comparable(first: Arm, second: Arm) -> bool:
    """Whether two arms had as many training images, or one was fine-tuned from the other."""
    tuned = any(a.parent is b or b.parent is a for a in first for b in second)
    return tuned or first[0].size == second[0].size


def _difference(first: Arm, second: Arm) -> dict[str, Any]:
    """Returns the first arm's CIDEr minus the second's, paired by image."""
    ciders = [[run.image_scores["cider"] for run in arm] for arm in (first, second)]
    found = interval(*ciders)
    return {
        "first": first[0].arm,
        "second": second[0].arm,
        "train_images": first[0].size,
        "seeds": [len(first), len(second)],
        "readouts": [arm[0].scores["readout"] for arm in (first, second)],
        **found._asdict(),
        "sds": [seed_deviation(by_seed) for by_seed in ciders],
        "clear": found.clear,
    }


def short_labels(arms: Iterable[str]) -> dict[str, str]:
    """Returns a short, distinct label for each arm's name.

    A long name loses the words that all arms share. If it is still too long, it loses its middle
    words, or else it is cut and numbered. The report has a key to the labels.
    """
    words = {arm: arm.split("-") for arm in arms}
    shared = set.intersection(*map(set, words.values())) - set(ORDER)
    labels: dict[str, str] = {}
    for number, arm in enumerate(words, 1):
        label = arm if len(arm) <= LONGEST else "-".join(w for w in words[arm] if w not in shared)
        label = " ".join(printable(label).split())
        if len(label) > LONGEST:
            label = _without_middle(label)
        if not 0 < len(label) <= LONGEST or label in {*labels.values(), *(words.keys() - {arm})}:
            label = f"{(label or printable(arm))[: LONGEST - 6].rstrip(' -')}… ({number})"
        labels[arm] = label
    return labels


def _without_middle(label: str) -> str:
    """Keeps the first word, and as many of the last as fit, since a swept value comes last."""
    first, *others = label.split("-")
    shorter = (f"{first}…{'-'.join(others[start:])}" for start in range(1, len(others)))
    return next((text for text in shorter if len(text) <= LONGEST), label)

"""Pools the runs of each arm over their seeds, into the numbers that study.json holds."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from captioning.comparison.finished import FinishedRun
from captioning.comparison.labels import short_labels
from captioning.evaluation.statistics import interval, seed_deviation
from captioning.runs.models import shareable
from captioning.runs.naming import source_name

ROWS = "cells"  # the key under which a study has a row for each arm and training size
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
        "leads": _leads(list(arms.values())),
    }


def _leads(arms: Sequence[Arm]) -> list[dict[str, Any]]:
    """Returns the best arm's difference from each other arm, from the closest to the furthest.

    The arms are those of the training size that most share, and any that they were fine-tuned from.
    """
    size = Counter(arm[0].size for arm in arms).most_common(1)[0][0]
    parents = [run.parent for arm in arms for run in arm if run.size == size]
    rivals = [arm for arm in arms if arm[0].size == size or any(run in parents for run in arm)]
    best, *others = sorted(
        rivals, key=lambda arm: -np.mean([run.image_scores["cider"] for run in arm])
    )
    return [_difference(best, other) for other in others]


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
        "started_from": first.parent and first.parent.arm,
        "plugins": first.run.provenance()["plugins"],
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

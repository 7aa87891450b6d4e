"""Runs pooled into arms, and reduced to one small JSON-ready summary."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from captioning.console import log
from captioning.data.features import content_hash
from captioning.errors import CaptioningError
from captioning.evaluation import statistics
from captioning.runs.folder import Run
from captioning.runs.formats import read_record
from captioning.runs.naming import data_name
from captioning.settings import Settings
from captioning.training.planning import arm_of
from captioning.training.resolving import Amount

ORDER = ("soft", "hard", "none", "random")
ROWS = "cells"  # the released key of a study's rows, one for each arm and size
GROUNDING = ("mass", "uniform", "peak", "centre", "swap")


@dataclass(eq=False)
class Result:
    """A finished run, with its captions of the test images."""

    run: Run
    arm: str
    settings: Settings
    summary: dict[str, Any]
    images: list[dict[str, Any]]
    parent: "Result | None" = None  # the run that it was fine-tuned from, if that is there too

    @property
    def size(self) -> int:
        return self.summary["train_images"]

    @cached_property
    def measured(self) -> dict[str, statistics.Measured]:
        return statistics.measure(np.array([image["tally"] for image in self.images]))


def read_results(folders: Sequence[str | Path], names: Mapping[str, str]) -> list[Result]:
    """`names` may give a folder's arm; otherwise its settings do."""
    results = []
    all_of_version_1 = all(Run.open(folder).has_version_1 for folder in folders)
    for folder in dict.fromkeys(map(str, folders)):
        if not (run := Run.open(folder)).finished:
            log.warning(
                "%s is unfinished and is left out. `captioning resume` goes on with it.", folder
            )
            continue
        if "cider" not in (summary := run.summary())["test"]:
            raise CaptioningError(
                f"{folder} has no test scores, as its test images have no captions."
            )
        arm = names.get(folder) or _arm(run, all_of_version_1)
        results.append(Result(run, arm, run.settings(), summary, _details(run, "test")))
    if not results:
        raise CaptioningError(
            "There is no finished run to report on. Give one or more run folders."
        )
    _link_parents(results)
    _check_comparable(results)
    return sorted(
        results,
        key=lambda r: (
            r.parent is None,
            -r.size,
            ORDER.index(r.arm) if r.arm in ORDER else len(ORDER),
            r.arm,
            r.settings.seed,
        ),
    )


def _details(run: Run, name: str) -> list[dict[str, Any]]:
    images = read_record(run.evaluations / f"{name}-details.json")["images"]
    return sorted(images, key=lambda image: str(image["image_id"]))


def _link_parents(results: Sequence[Result]) -> None:
    """A starting model is shown on the fine-tuned run's test images, where that run scored it."""
    if tuned := [result for result in results if "start" in result.summary]:
        by_model = {content_hash(r.run.model_file): r for r in results if r.run.model_file.exists()}
        for child in tuned:
            if parent := by_model.get(child.summary["start"]["model"]):
                child.parent, parent.images = parent, _details(child.run, "start")
                parent.summary = parent.summary | {"test": child.summary["start"]["test"]}


def _arm(run: Run, among_its_own: bool) -> str:
    """A run of format version 1 has no label, and does not say how many images it had to skip.

    Beside newer runs, its label shows where the defaults have changed since.
    """
    if not run.has_version_1:
        return run.provenance()["arm"]
    settings, summary = run.settings(), run.summary()
    images, captions = summary["train_images"], summary["train_captions"]
    most = images // 3 + 1  # with more bad photographs than that, it would not have trained
    listed = range(images, images + most + 1, min(settings.batch_size, most))
    amounts = [Amount(count, captions * count // images) for count in listed[:40]]
    return min((arm_of(settings, amount, "fp32", among_its_own) for amount in amounts), key=len)


def _check_comparable(results: Sequence[Result]) -> None:
    def test_set(result: Result) -> list[Any]:
        return [(image["image_id"], image["references"]) for image in result.images]

    seen: dict[object, Result] = {}
    for result in results:
        if test_set(result) != test_set(results[0]):
            raise CaptioningError(
                f"{result.run.folder} and {results[0].run.folder} were tested on different "
                "images or references, so their scores cannot be compared. Report them apart."
            )
        if (
            twin := seen.setdefault((result.arm, result.size, result.settings.seed), result)
        ) is not result:
            raise CaptioningError(
                f"{result.run.folder} and {twin.run.folder} have the same settings and seed, and "
                "counting both would hide noise. Leave one out."
            )


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    groups: dict[tuple[int, str], dict[int, Result]] = defaultdict(dict)
    for result in results:
        groups[result.size, result.arm][result.settings.seed] = result
    return {
        "data": data_name(results[0].settings.data),
        "test_images": len(results[0].images),
        ROWS: [_row(list(runs.values())) for runs in groups.values()],
        "differences": [
            _difference(pairs)
            for first, second in itertools.combinations(groups.values(), 2)
            if (pairs := _pairs(first, second))
        ],
    }


def _pairs(
    first: Mapping[int, Result], second: Mapping[int, Result]
) -> list[tuple[Result, Result]]:
    """Each run with its starting model; or else, at one training size, with its seed's."""
    if tuned := [(r, r.parent) for r in first.values() if r.parent and r.parent in second.values()]:
        return tuned
    pairs = [(first[seed], second[seed]) for seed in sorted(first.keys() & second.keys())]
    return [(a, b) for a, b in pairs if a.size == b.size]


def _row(runs: Sequence[Result]) -> dict[str, Any]:
    first, tests = runs[0], [run.summary["test"] for run in runs]
    row = {
        "arm": first.arm,
        "train_images": first.size,
        "seeds": [run.settings.seed for run in runs],
        "beam": tests[0]["beam"],
        "readout": tests[0]["readout"],
        "scores": {
            name: statistics.estimate([run.measured[name] for run in runs])._asdict()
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
    return row


def _means(records: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, float]:
    columns = {key: [record.get(key) for record in records] for key in keys}
    return {
        key: float(np.mean(np.array(values)))
        for key, values in columns.items()
        if None not in values
    }


def _difference(pairs: Sequence[tuple[Result, Result]]) -> dict[str, Any]:
    first, second = zip(*pairs, strict=True)
    found = statistics.difference(
        *([run.measured["cider"] for run in side] for side in (first, second))
    )
    names = {"first": first[0].arm, "second": second[0].arm, "train_images": first[0].size}
    return names | found._asdict() | {"clear": found.clear}

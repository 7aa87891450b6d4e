"""Finished runs, read and sorted into arms."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from captioning.config.settings import TABLE, Settings
from captioning.evaluation import statistics
from captioning.evaluation.splits import evaluate
from captioning.runs.folder import Run
from captioning.runs.formats import read_record
from captioning.runs.naming import UNNAMED, safe, word_for
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.system.files import content_hash

ORDER = ("soft", "hard", "none", "random")
NOT_OF_AN_ARM = {*UNNAMED, "seed", "train_images", "precision", "keep_copies", "init"}


@dataclass(eq=False)
class FinishedRun:
    """A finished run, with its captions of the test images."""

    run: Run
    arm: str
    settings: Settings
    summary: dict[str, Any]
    images: list[dict[str, Any]]
    parent: "FinishedRun | None" = None  # the run that it was fine-tuned from, if that is there too
    evaluation: str = "test"  # how its files in eval/ begin; test-sample under another read-out

    @property
    def size(self) -> int:
        return self.summary["train_images"]

    @property
    def is_other_readout(self) -> bool:
        return self.evaluation.startswith("test-")

    @cached_property
    def image_scores(self) -> dict[str, np.ndarray]:
        return statistics.image_scores(np.array([image["tally"] for image in self.images]))

    def record(self, name: str) -> dict[str, Any] | None:
        """What `evaluate` or `faithfulness` saved, unless the model has been trained on since."""
        file, model = self.run.evaluations / f"{self.evaluation}-{name}.json", self.run.model_file
        if not file.exists():
            return None
        record = read_record(file)
        return None if model.exists() and record.get("model") != content_hash(model) else record

    def has_other(self, readout: str) -> bool:
        """Whether the model can be decoded by `readout`, and is not by default."""
        own = self.settings  # a decoder's class is not looked at, as that would import a plug-in
        has_marginal = own.attention == "hard" and own.decoder != "xu"
        return readout != own.readout and (readout != "marginal" or has_marginal)

    def with_readout(self, readout: str) -> "FinishedRun":
        """The same model with another read-out, as an arm of its own. It is scored if need be."""
        other = replace(self, arm=f"{self.arm}-{readout}", evaluation=f"test-{safe(readout)}")
        other.settings = replace(self.settings, readout=readout)
        if not (scores := other.record("scores")):
            log.info("Scoring %s with --readout %s.", self.run.folder, readout)
            scores = evaluate(
                self.run.folder, readout=readout, meteor="meteor" in self.summary["test"]
            )
        images = _details(self.run, other.evaluation)
        return replace(other, summary=self.summary | {"test": scores}, images=images, parent=None)


def read_results(
    folders: Sequence[str | Path],
    names: Mapping[str, str],
    readouts: Mapping[str, Sequence[str]] | Sequence[str] = (),
) -> list[FinishedRun]:
    """`names` may give a folder's arm; otherwise its settings do. `readouts` add more arms."""
    results, names = [], {Path(folder).as_posix(): name for folder, name in names.items()}
    for folder in dict.fromkeys(Path(folder).as_posix() for folder in folders):
        if not (run := Run.open(folder)).finished:
            log.warning(
                "%s is unfinished and is left out. `captioning resume` goes on with it.", folder
            )
            continue
        if "cider" not in (summary := run.summary())["test"]:
            raise CaptioningError(
                f"{folder} has no test scores, as its test images have no captions."
            )
        arm = names.get(folder) or run.provenance()["arm"]
        results.append(FinishedRun(run, arm, run.settings(), summary, _details(run, "test")))
    if not results:
        raise CaptioningError(
            "There is no finished run to report on. Give one or more run folders."
        )
    _tell_apart([result for result in results if result.run.folder.as_posix() not in names])
    _link_parents(results)
    _check_comparable(results)  # before any long work
    parents = [result.parent for result in results]  # which are shown on other data than their own
    results += [
        result.with_readout(readout)
        for result in results
        for readout in dict.fromkeys(
            readouts.get(result.arm, ()) if isinstance(readouts, Mapping) else readouts
        )
        if result.has_other(readout) and result not in parents
    ]
    order = [*ORDER, *names.values(), *sorted(result.arm for result in results)]
    _check_comparable(results)
    return sorted(
        results,
        key=lambda r: (
            r.parent is None,
            -r.size,
            r.is_other_readout,
            order.index(r.arm),
            r.settings.seed,
        ),
    )


def _details(run: Run, name: str) -> list[dict[str, Any]]:
    return sorted(run.details(name), key=lambda image: str(image["image_id"]))


def _tell_apart(results: Sequence[FinishedRun]) -> None:
    """Runs with one label but other settings, as when a default has changed, get longer labels."""
    groups = defaultdict(list)
    for result in results:
        groups[result.arm, result.size].append(result)
    for alike in groups.values():
        first, *others = (result.settings for result in alike)
        differing = {name for other in others for name in first.differences(other)}
        named = [name for name in TABLE if name in differing - NOT_OF_AN_ARM]
        digests = [_weights(result) for result in alike]
        for result, digest in zip(alike, digests, strict=True):
            words = [word_for(name, getattr(result.settings, name)) for name in named]
            words += [f"weights-{digest[:6] or 'published'}"] if len({*digests}) > 1 else []
            result.arm = "-".join([result.arm, *words])


def _weights(result: FinishedRun) -> str:
    published = result.settings.encoder_weights is None
    return "" if published else str(result.run.provenance()["encoder"]).rpartition("-")[2]


def first_runs(results: Sequence[FinishedRun], baseline: str | None) -> list[FinishedRun]:
    """Each arm's first run at the largest size, and the baseline's before the others."""
    firsts: dict[str, FinishedRun] = {}
    for result in results:
        if result.size == results[0].size or result is results[0].parent:
            firsts.setdefault(result.arm, result)
    return sorted(firsts.values(), key=lambda result: result.arm != baseline)


def _link_parents(results: Sequence[FinishedRun]) -> None:
    """A starting model is shown on the fine-tuned run's test images, where that run scored it."""
    if tuned := [result for result in results if "start" in result.summary]:
        by_model = {content_hash(r.run.model_file): r for r in results if r.run.model_file.exists()}
        for child in tuned:
            if parent := by_model.get(child.summary["start"]["model"]):
                child.parent, parent.images = parent, _details(child.run, "start")
                parent.summary = parent.summary | {"test": child.summary["start"]["test"]}
                parent.evaluation = "start"


def _check_comparable(results: Sequence[FinishedRun]) -> None:
    def test_set(result: FinishedRun) -> list[Any]:
        return [(image["image_id"], image["references"]) for image in result.images]

    seen: dict[object, FinishedRun] = {}
    for result in results:
        if test_set(result) != test_set(results[0]):
            raise CaptioningError(
                f"{result.run.folder} and {results[0].run.folder} were tested on different "
                "images or references, so their scores cannot be compared. Report them apart."
            )
        if (
            same := seen.setdefault((result.arm, result.size, result.settings.seed), result)
        ) is not result:
            raise CaptioningError(
                f"{result.run.folder} and {same.run.folder} have the same settings and seed, and "
                "counting both would hide noise. Leave one out."
            )

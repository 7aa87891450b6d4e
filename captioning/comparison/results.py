"""Finished runs, read and sorted into arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from captioning.config.settings import Settings
from captioning.evaluation import statistics
from captioning.evaluation.splits import evaluate
from captioning.runs.folder import Run
from captioning.runs.formats import read_record
from captioning.runs.naming import safe
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.system.files import content_hash
from captioning.training.defaults import Amount
from captioning.training.planning import arm_of

ORDER = ("soft", "hard", "none", "random")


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

    @cached_property
    def measured(self) -> dict[str, np.ndarray]:
        return statistics.image_scores(np.array([image["tally"] for image in self.images]))

    def record(self, name: str) -> dict[str, Any] | None:
        """What `evaluate` or `faithfulness` saved, unless the model has been trained on since."""
        file, model = self.run.evaluations / f"{self.evaluation}-{name}.json", self.run.model_file
        if not file.exists():
            return None
        record = read_record(file)
        return None if model.exists() and record.get("model") != content_hash(model) else record

    def under(self, readout: str) -> "FinishedRun":
        """The same model with another read-out, as an arm of its own. It is scored if need be."""
        other = replace(self, arm=f"{self.arm}-{readout}", evaluation=f"test-{safe(readout)}")
        if not (scores := other.record("scores")):
            log.info("Scoring %s with --readout %s.", self.run.folder, readout)
            scores = evaluate(self.run.folder, readout=readout)
        images = _details(self.run, other.evaluation)
        return replace(other, summary=self.summary | {"test": scores}, images=images, parent=None)


def read_results(
    folders: Sequence[str | Path], names: Mapping[str, str], readouts: Sequence[str] = ()
) -> list[FinishedRun]:
    """`names` may give a folder's arm; otherwise its settings do. `readouts` add more arms."""
    results, names = [], {Path(folder).as_posix(): name for folder, name in names.items()}
    newest = max((Run.open(folder).version for folder in folders), default=0)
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
        arm = names.get(folder) or _arm(run, newest)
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
        result.under(readout)
        for result in results
        for readout in dict.fromkeys(readouts)
        if readout != result.settings.readout and result not in parents
    ]
    _check_comparable(results)
    return sorted(
        results,
        key=lambda r: (
            r.parent is None,
            -r.size,
            r.evaluation.startswith("test-"),
            ORDER.index(r.arm) if r.arm in ORDER else len(ORDER),
            r.arm,
            r.settings.seed,
        ),
    )


def _details(run: Run, name: str) -> list[dict[str, Any]]:
    images = read_record(run.evaluations / f"{name}-details.json")["images"]
    return sorted(images, key=lambda image: str(image["image_id"]))


def _tell_apart(results: Sequence[FinishedRun]) -> None:
    """A label leaves out the encoder's weights and the tokenizer, until runs differ in them."""
    for arm in {result.arm for result in results}:
        alike = [result for result in results if result.arm == arm]
        digests = [_weights(result) for result in alike]
        stems = [Path(result.settings.encoder_weights or "published").stem for result in alike]
        named = len({*zip(stems, digests, strict=True)}) == len({*stems}) == len({*digests})
        by_spaces = [result.settings.tokenizer in ("segmented", "spaces") for result in alike]
        for result, digest, stem, spaced in zip(alike, digests, stems, by_spaces, strict=True):
            if len({*digests}) > 1:
                result.arm += f"-{stem if named else digest[:6]}-weights"
            if spaced and not all(by_spaces):
                result.arm += f"-{result.settings.tokenizer}"


def _weights(result: FinishedRun) -> str:
    published = result.settings.encoder_weights is None
    return "" if published else str(result.run.provenance()["encoder"]).rpartition("-")[2]


def find_arm(name: str, results: Sequence[FinishedRun], labels: Mapping[str, str]) -> str:
    """By its name, its label, or the folder of one of its runs."""
    for result in results:
        if name in (result.arm, labels[result.arm]) or Path(name) == result.run.folder:
            return result.arm
    raise CaptioningError(
        f"--baseline {name} is not among the arms. Choose from: {', '.join(labels.values())}."
    )


def leaders(results: Sequence[FinishedRun], baseline: str | None) -> list[FinishedRun]:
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


def _arm(run: Run, version: int) -> str:
    """Its label, which names what departs from the defaults of format `version`.

    An older run's is worked out anew, without knowing how many images it had to skip.
    """
    if run.version == version and "arm" in run.provenance():
        return run.provenance()["arm"]
    settings, summary = run.settings(), run.summary()
    images, captions = summary["train_images"], summary["train_captions"]
    most = images // 3 + 1  # with more bad photographs than that, it would not have trained
    listed = range(images, images + most + 1, min(settings.batch_size, most))
    amounts = [Amount(count, captions * count // images) for count in listed[:40]]
    return min(
        (arm_of(settings, amount, settings.precision, version) for amount in amounts), key=len
    )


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

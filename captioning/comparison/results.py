"""Reads finished runs, sorts them into arms, and checks that their scores can be compared.

An arm is one model under comparison. Its runs differ only in the seed and the training size.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from captioning.comparison.finished import SPLIT_NAMES, FinishedRun, ReportSplit
from captioning.comparison.folders import runs_in
from captioning.config.settings import TABLE
from captioning.runs.folder import Run
from captioning.runs.naming import UNNAMED, short_hash, word_for
from captioning.system.console import log, quoted
from captioning.system.errors import CaptioningError
from captioning.system.files import content_hash

ORDER = ("soft", "hard", "none", "random")
# Runs that differ in these settings alone belong to one arm.
NOT_OF_AN_ARM = {*UNNAMED, "seed", "train_images", "precision", "keep_copies", "copy_rule", "init"}


def read_results(
    folders: Sequence[str | Path],
    names: Mapping[str, str],
    readouts: Mapping[str, Sequence[str]] | Sequence[str] = (),
    split: ReportSplit = "test",
    trust: bool = False,
) -> list[FinishedRun]:
    """Returns the finished runs in `folders`, with their scores on `split`, in the report's order.

    `names` maps a folder to the name of its arm. Each of `readouts` adds further arms.
    """
    results, named_arms = _open_runs(folders, names, split)
    _refuse_repeated_runs(results)
    parents = _link_parents(results)
    for result in results:
        if result in parents:
            result.read_scores_as_parent_of(parents[result], trust)
        else:
            result.read_scores(trust)
        _refuse_other_images(result, results[0])

    # A parent is shown on its child's images, so it gets no other read-outs on its own.
    for result in [result for result in results if result not in parents]:
        wanted = readouts.get(result.arm, ()) if isinstance(readouts, Mapping) else readouts
        for readout in dict.fromkeys(wanted):
            other = result.with_readout(readout, trust)
            if other:
                _refuse_other_images(other, results[0])
                results.append(other)
    _refuse_repeated_runs(results)

    order = [*ORDER, *named_arms, *sorted(result.arm for result in results)]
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


def _open_runs(
    folders: Sequence[str | Path], names: Mapping[str, str], split: ReportSplit
) -> tuple[list[FinishedRun], list[str]]:
    """Returns the finished runs, and the names that the user or `compare` gave arms, in order."""
    given_names = {Path(folder): name for folder, name in names.items()}
    found: dict[Path, tuple[Path, str | None, str | None]] = {}
    for given in map(Path, folders):
        for folder, name_in_comparison in runs_in(given).items():
            name = given_names.get(folder) or given_names.get(given)
            if name or folder.resolve() not in found:
                found[folder.resolve()] = folder, name, name_in_comparison

    results, not_named_by_user = [], []
    for folder, name, name_in_comparison in found.values():
        run = Run.open(folder)
        if not run.finished:
            remedy = f"captioning resume {quoted(folder)}"
            log.warning("%s is unfinished and is left out. To finish it: %s", folder, remedy)
            continue
        arm = name or name_in_comparison or run.provenance()["arm"]
        results.append(FinishedRun.open(run, arm, split))
        if not name:
            not_named_by_user.append(results[-1])
    if not results:
        raise CaptioningError(
            "There is no finished run to report on. Give one or more run folders, or the folder "
            "that `captioning compare` wrote."
        )
    _tell_apart(not_named_by_user)
    return results, [*names.values(), *(name for _, _, name in found.values() if name)]


def _tell_apart(results: Sequence[FinishedRun]) -> None:
    """Renames runs that share a name but are different models, so that they are not pooled.

    That happens when a default, the encoder's weights or a plug-in's code changed between runs.
    """
    groups = defaultdict(list)
    for result in results:
        groups[result.arm, result.size].append(result)
    for alike in groups.values():
        first, *others = (result.settings for result in alike)
        differing = {name for other in others for name in first.differences(other)}
        named = [name for name in TABLE if name in differing - NOT_OF_AN_ARM]
        weights_differ = len(set(map(_encoder_weights, alike))) > 1
        edited = _edited_plugins(alike)
        for result in alike:
            words = [word_for(name, getattr(result.settings, name)) for name in named]
            if weights_differ:
                words.append(f"weights-{_encoder_weights(result)}")
            if edited:
                hashes = result.run.provenance()["plugins"]
                words.append(f"code-{short_hash([hashes.get(module) for module in edited])}")
            result.arm = "-".join([result.arm, *words])


def _edited_plugins(results: Sequence[FinishedRun]) -> list[str]:
    """Returns the plug-in modules whose source was not the same in all these runs."""
    versions = defaultdict(set)
    for result in results:
        for module, source_hash in result.run.provenance()["plugins"].items():
            versions[module].add(source_hash)
    return sorted(module for module, hashes in versions.items() if len(hashes) > 1)


def _encoder_weights(result: FinishedRun) -> str:
    """Returns a short name for the encoder's weights. A local file goes by its hash."""
    if result.settings.encoder_weights is None:
        return "published"
    identity = result.run.provenance()["encoder"] or "local"
    return identity.rpartition("-")[2][:6]


def first_runs(results: Sequence[FinishedRun], baseline: str | None) -> list[FinishedRun]:
    """Returns each arm's first seed at the largest training size, with the baseline's first."""
    firsts: dict[str, FinishedRun] = {}
    for result in results:
        if result.size == results[0].size or result is results[0].parent:
            firsts.setdefault(result.arm, result)
    return sorted(firsts.values(), key=lambda result: result.arm != baseline)


def _link_parents(results: Sequence[FinishedRun]) -> dict[FinishedRun, FinishedRun]:
    """Sets `parent` on each run that was fine-tuned from another of `results`.

    Returns a child for each parent, as a parent is shown on the data that it was fine-tuned on.
    """
    tuned = [result for result in results if "start" in result.summary]
    if not tuned:
        return {}
    by_model = {content_hash(r.run.model_file): r for r in results if r.run.model_file.exists()}
    for child in tuned:
        child.parent = by_model.get(child.summary["start"]["model"])
    return {child.parent: child for child in tuned if child.parent}


def _refuse_other_images(result: FinishedRun, first: FinishedRun) -> None:
    def scored_on(result: FinishedRun) -> list[Any]:
        return [(image["image_id"], image["references"]) for image in result.images]

    if scored_on(result) != scored_on(first):
        raise CaptioningError(
            f"{result.run.folder} and {first.run.folder} have different images or references in "
            f"their {SPLIT_NAMES[result.split]} splits, so their scores cannot be compared. Write "
            "a separate report for each."
        )


def _refuse_repeated_runs(results: Sequence[FinishedRun]) -> None:
    seen: dict[object, FinishedRun] = {}
    for result in results:
        same = seen.setdefault((result.arm, result.size, result.settings.seed), result)
        if same is not result:
            raise CaptioningError(
                f"{result.run.folder} and {same.run.folder} have the same settings and seed. "
                "Counting both would make the intervals too narrow, so leave one out."
            )

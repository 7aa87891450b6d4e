"""Continuing a run: it must still have its own settings, data, encoder and plug-in code.

`captioning resume` may change three things, and each change is recorded in the run's config.json:
where the data is, how many epochs the run has, and the version of a plug-in.
"""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioning.config.options import Config
from captioning.config.settings import EXTENSION, Settings, flag, whole_number
from captioning.data.sources import absolute, is_named
from captioning.runs.folder import Run
from captioning.runs.models import model_file
from captioning.system import distributed, files, plugins
from captioning.system.console import log, quoted
from captioning.system.errors import CaptioningError
from captioning.training.checkpoints import read_progress
from captioning.training.conflicts import unused_settings
from captioning.training.preparation import Setup


def as_begun(config: Config, run: Run) -> Config:
    """Adds the choices that a begun run keeps, unless the user now asks for something else."""
    if config.config or not run.config_file.exists():
        return config
    begun = run.settings()
    kept = [name for name in ("copy_rule", *EXTENSION) if name not in config.typed]
    kept += ["precision"] if config.precision in (None, "auto") else []
    return config.replace(**{name: getattr(begun, name) for name in kept})


@contextmanager
def opened(
    run: Run, setup: Setup, arm: str, changes: Mapping[str, Any], accept_edits: bool
) -> Iterator[None]:
    """Locks the run's folder, and creates the run or checks that it is this one. Rank 0 does it.

    `changes` are the settings that `resume` was asked to change.
    """
    if not distributed.is_main():
        yield
        return
    with run.locked():
        settings, origins = setup.settings, setup.provenance()
        if not run.config_file.exists():
            run.create(settings, origins | {"arm": arm, "plugin_edits": []})
        # Another process may have created or changed the run before this one had the lock.
        refuse_other_settings(run, replace(run.settings(), **changes), settings)
        _refuse_other_inputs(run, origins)
        edits = _accepted_edits(run, settings, accept_edits)
        if "epochs" in changes:
            _reopen(run, changes)
        if changes or edits:
            run.amend(changes, edits)
        warn_of_mixed_code(run)
        if settings.init and not (run.start_file.exists() or run.checkpoint_file.exists()):
            files.write_bytes(run.start_file, model_file(settings.init).read_bytes())
        yield


def resume_command(run: Run, settings: Settings, epochs: int | None = None) -> str:
    """The command that continues the run, to a new total of `epochs` if one is given."""
    length = "" if epochs is None else f" --epochs {epochs}"
    trust = " --trust" if any(map(plugins.is_plugin, settings.training_parts)) else ""
    return f"captioning resume {quoted(run.folder)}{length}{trust}"


def refuse_other_settings(run: Run, begun: Settings, settings: Settings) -> None:
    """Raises if `settings` would not give the run that was begun, and says how to go on."""
    unused = unused_settings(settings)
    changes = {k: pair for k, pair in settings.differences(begun).items() if k not in unused}
    if not changes:
        return
    lines = [f"  {flag(name)}: {old} there, {new} now" for name, (new, old) in changes.items()]
    if settings.epochs > begun.epochs:
        remedy = f"train that run further: {resume_command(run, begun, settings.epochs)}"
    else:
        remedy = f"continue that run: {resume_command(run, begun)}"
    raise CaptioningError(
        f"{run.folder} holds a run with other settings, and nothing was changed:\n"
        + "\n".join(lines)
        + f"\nGive another --out, or {remedy}"
        "\nThat command takes --data and --images, if they have moved."
    )


def _refuse_other_inputs(run: Run, provenance: dict[str, Any]) -> None:
    for key, what in (("data", "photographs or captions"), ("encoder", "encoder's weights")):
        if run.provenance()[key] not in (None, provenance[key]):  # None: it was not recorded
            raise CaptioningError(
                f"The {what} have changed since {run.folder} was started, and nothing was "
                "overwritten. Restore them, or train anew with another --out."
            )


def _accepted_edits(run: Run, settings: Settings, accept: bool) -> dict[str, Any]:
    """Raises if a plug-in was edited, unless the user accepts it. Returns what to record then."""
    recorded = run.provenance()
    edited = plugins.edited_sources(settings.training_parts, recorded["plugins"])
    if not edited:
        return {}
    hashes = plugins.source_hashes(settings.training_parts)
    if not (run.finished or run.checkpoint_file.exists()):  # the old code has trained nothing
        return {"plugins": hashes}
    if not accept:
        go_on = "--epochs N " if run.finished else ""
        raise CaptioningError(
            f"The code of {', '.join(edited)} has changed since {run.folder} was started, and "
            "nothing was overwritten. Give another --out to train the new code, or restore the "
            "old code. To train that run further with the new code, and so mix the two: "
            f"captioning resume {quoted(run.folder)} {go_on}--trust --accept-edits"
        )
    if run.finished and settings.epochs == run.settings().epochs:  # no step will use the new code
        return {}
    edit = {"step": read_progress(run.checkpoint_file).step, "modules": edited}
    return {"plugins": hashes, "plugin_edits": [*recorded["plugin_edits"], edit]}


def warn_of_mixed_code(run: Run) -> None:
    for edit in run.provenance()["plugin_edits"]:
        log.warning(
            "%s mixes two versions of %s: one up to step %d, and an edited one after it.",
            *(run.folder, ", ".join(edit["modules"]), edit["step"]),
        )


def new_length(run: Run, epochs: int | None) -> dict[str, Any]:
    """The settings that change when a run is to have `epochs` in all. Raises if it cannot."""
    begun = run.settings()
    if epochs is None or whole_number("epochs", epochs, 1, 10**9) == begun.epochs:
        return {}
    progress = read_progress(run.checkpoint_file)
    fine_tune = (
        f"captioning train {begun.attention} --init {quoted(run.folder)} --data ... --out ..."
    )
    if run.finished and not run.checkpoint_file.exists():
        raise CaptioningError(
            f"{run.checkpoint_file} is missing, so the run cannot go on from where it stopped. "
            f"Restore the file, or fine-tune its best model: {fine_tune}"
        )
    if progress.reward_from is not None or (begun.reward and begun.init):
        raise CaptioningError(
            f"{run.folder} has reached its self-critical stage, so --epochs can no longer change. "
            f"For more of that stage, start from its best model: {fine_tune} --reward cider"
        )
    if epochs <= progress.epoch:
        raise CaptioningError(
            f"{run.folder} has already trained {progress.epoch} epochs. --epochs is the new total, "
            "so give a larger number."
        )
    if progress.step in (0, *begun.extended_at):  # no step was taken under the plan being replaced
        return {"epochs": epochs}
    return {
        "epochs": epochs,
        "extended_at": (*begun.extended_at, progress.step),
        "extended_from": (*begun.extended_from, begun.epochs),
    }


def _reopen(run: Run, changes: Mapping[str, Any]) -> None:
    """Sets a finished run's results aside. A kill before `amend` leaves it to finish as before."""
    if not new_length(run, changes["epochs"]).items() <= changes.items():
        raise CaptioningError(f"{run.folder} was trained on just now. Run the command again.")
    if run.finished:
        log.info("The model and the test results so far are kept in %s.", run.reopen())


def new_places(
    begun: Settings,
    data: str | Path | None,
    more_data: Sequence[str | Path],
    images: str | Path | None,
) -> dict[str, Any]:
    """The settings that change when a run's data has moved. Raises if a place does not exist."""
    moved: dict[str, Any] = {}
    if data:
        moved["data"] = absolute(str(data))
        if begun.images and not os.path.exists(begun.images):
            moved["images"] = None
    if more_data:
        moved["more_data"] = tuple(absolute(str(place)) for place in more_data)
    if images:
        moved["images"] = os.path.abspath(os.path.expanduser(images))
    places = moved.get("data", begun.data), *moved.get("more_data", begun.more_data)
    for place in places:
        if not (is_named(place) or os.path.exists(place) or glob.glob(place, recursive=True)):
            option = "--data" if place == places[0] else "--more-data, with any others in order"
            raise CaptioningError(
                f"The run's data, {place}, is no longer there. Give its new place as {option}."
            )
    return moved

"""What a command comes to before any data is read: its folder, and the label of its arm."""

import glob
import os
from collections.abc import Container, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from captioning.config.options import Config, flag
from captioning.config.settings import Settings
from captioning.data.sources import absolute, is_named
from captioning.runs import formats, models, naming
from captioning.runs.folder import Run
from captioning.system.console import log
from captioning.system.devices import Precision
from captioning.system.errors import CaptioningError
from captioning.training import fine_tuning
from captioning.training.defaults import (
    OF_HARD,
    Amount,
    refuse_conflicts,
    resolve,
    unused_settings,
)
from captioning.training.estimators import Estimator

ANY_AMOUNT = Amount(1, 1)  # which settings are unused does not depend on it


def unused_in(config: Config) -> dict[str, str]:
    """The settings that were given and would do nothing, each with the reason."""
    whole = fine_tuning.with_parents_architecture(config, Run(folder_of(config)))
    settings = resolve(whole, ANY_AMOUNT)
    refuse_conflicts(settings)
    unused = unused_settings(settings).items()
    return {name: why for name, why in unused if getattr(config, name) != getattr(Config, name)}


def tidied(config: Config, quiet: Container[str] = ()) -> Config:
    """With absolute paths, so that a run works from any folder, and with nothing that is unused.

    It warns of each unused setting that is not in `quiet`.
    """
    names = ["images", "encoder_weights", "cache"]
    if config.init and models.is_path(config.init):
        names.append("init")
    if not is_named(config.data):
        names.append("data")
    paths = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    whole: dict[str, Any] = {k: os.path.abspath(os.path.expanduser(v)) for k, v in paths.items()}
    whole["more_data"] = tuple(map(absolute, config.more_data))
    config = replace(config, **whole)
    config = fine_tuning.without_overruled(config, Run(folder_of(config)))
    for name, reason in (unused := unused_in(config)).items():
        if name not in quiet:
            log.warning("%s does nothing here: %s.", flag(name), reason)
    usual = resolve(config.opened(["image_size"]), ANY_AMOUNT).image_size
    return config.opened([*unused, "image_size"] if config.image_size == usual else unused)


def moved(
    config: Config,
    data: str | Path | None,
    more_data: Sequence[str | Path],
    images: str | Path | None,
) -> Config:
    """A begun run's `config`, with its data in new places. An old place must still be there."""
    if data:
        still_there = config.images and os.path.exists(config.images)
        config = replace(
            config, data=absolute(str(data)), images=config.images if still_there else None
        )
    if more_data:
        config = replace(config, more_data=tuple(absolute(str(place)) for place in more_data))
    for place in (config.data, *config.more_data):
        if not (is_named(place) or os.path.exists(place) or glob.glob(place, recursive=True)):
            option = "--data" if place == config.data else "--more-data, with any others in order"
            raise CaptioningError(
                f"The run's data, {place}, is no longer there. Give its new place as {option}."
            )
    return replace(config, images=os.path.abspath(os.path.expanduser(images))) if images else config


def what_to_lower(config: Config) -> str:
    """If memory runs out: the settings that were raised the most, or else the batch."""
    usual = {"samples": 16, "hidden_size": 512, "embedding_size": 512, "attention_size": 256}
    usual |= {"image_size": 256, "grid": 8, "beam": 3, "batch_size": 16, "captions_per_image": 5}
    raised = {name: (getattr(config, name) or 0) / value for name, value in usual.items()}
    names = [name for name in sorted(raised, key=lambda name: -raised[name]) if raised[name] > 1]
    listed = (
        f"{flag(name)} {getattr(config, name) or ''}".strip()
        for name in dict.fromkeys([*names, "batch_size"])
    )
    return f"Lower {' or '.join(listed)}, or close other programs."


def folder_of(config: Config) -> Path:
    return Path(config.out).expanduser() if config.out else naming.default_folder(config)


def begun_earlier(config: Config) -> Config | None:
    """If these settings lead to a run that an earlier release began, they are read as it did."""
    unnamed = [k for k, v in formats.UNNAMED_IN_VERSION_1.items() if getattr(config, k) == v]
    if config.attention != "hard":
        unnamed += [*OF_HARD, *Estimator.uses]
    if (run := Run(folder_of(config.opened(unnamed)))).version != 1:
        run = Run(folder_of(config))
    if config.image_size == 256 and not (config.encoder or run.config_file.exists()):
        run = Run(folder_of(config.opened(["image_size"])))  # the default before version 4
    if run.version == formats.FORMAT_VERSION:
        return None
    log.info("%s was begun by an earlier release, whose defaults it keeps.", run.folder)
    config = formats.with_released_tiles(config, run.version, run.settings())
    return replace(formats.with_released_defaults(config, run.version), out=str(run.folder))


def label_of(own: Config, whole: Config) -> str:
    """An arm's name, from those of its `own` settings that do something in its `whole` config."""
    return naming.settings_name(own.opened(unused_in(whole)))


def arm_of(
    settings: Settings, amount: Amount, precision: Precision, version: int = formats.FORMAT_VERSION
) -> str:
    """Named by what departs from the defaults for that `amount`, whatever the seed and the size."""
    unused = unused_settings(settings)

    def same_run(trial: Config) -> bool:
        found = resolve(
            formats.with_released_defaults(trial, version, amount.images), amount, precision
        )
        return found.differences(settings).keys() <= unused.keys()

    config = settings.as_config()
    for field in fields(Config):
        if field.default in (None, "auto"):
            trial = config.opened([field.name])
            config = trial if same_run(trial) else config
    return naming.settings_name(replace(config, seed=0, train_images=None))

"""From what the user typed to a run's settings, and to its folder.

    the table | the recipe for the data | each part's own | the preset | the parent model | typed

A later layer overrules an earlier one. They are merged once, in `resolve`.
"""

import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from captioning.config.options import Config
from captioning.config.settings import ARCHITECTURE, DEFAULTS, Settings, flag
from captioning.data.sources import absolute
from captioning.encoders.networks import default_grid, default_size
from captioning.model import find_decoder
from captioning.model.votes import tries_every_cell
from captioning.runs import models, naming
from captioning.runs.folder import Run
from captioning.system import plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.training.conflicts import refuse_conflicts, unused_settings
from captioning.training.estimators import find_estimator
from captioning.training.recipe import DataStats, recipe

READOUTS = {"hard": {"readout": "argmax"}, "random": {"readout": "sample"}}
# Unless it is `votes`, a decoder feeds its cell back, which then bears on the later words.
RECURRENT_CELLS = {"estimator": "leave-one-out", "discount": 0.5}
TILES_A_SIDE = 4


def resolve(config: Config, data: DataStats | None = None) -> Settings:
    """Before the `data` is read, the values that depend on it are placeholders."""
    chosen = DEFAULTS | recipe(data or _placeholder(config))
    asked = config.preset_settings | _from_parent(config) | config.typed
    return Settings(**(chosen | _of_parts(chosen | asked, asked) | asked))


def chosen_from_data(config: Config, data: DataStats) -> dict[str, Any]:
    """The part of the recipe that nothing overrules."""
    asked = config.preset_settings | _from_parent(config) | config.typed
    return {name: value for name, value in recipe(data).items() if name not in asked}


def _placeholder(config: Config) -> DataStats:
    return DataStats(
        scenes=config.data in (None, "scenes"), wording="free" if config.init else None
    )


def _of_parts(values: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """What the kind of attention, the encoder, the decoder and the estimator each bring along."""
    own: dict[str, Any] = dict(READOUTS.get(values["attention"], {}))
    own["image_size"] = size = asked.get("image_size") or default_size(values["encoder"])
    own["grid"] = TILES_A_SIDE if values["tiles"] else default_grid(values["encoder"], size)
    if not tries_every_cell(find_decoder(values["decoder"])):
        own |= RECURRENT_CELLS
    if values["attention"] == "hard":
        own |= find_estimator((dict(values) | own | dict(asked))["estimator"]).defaults
    return own


def _from_parent(config: Config) -> dict[str, Any]:
    """What fine-tuning keeps of the model of --init. A run that has begun has its own copy."""
    if not config.init:
        return {}
    run = Run(Path(config.out or ""))
    has_weights = run.start_file.exists() or run.checkpoint_file.exists()
    if config.out and has_weights and run.settings().init == config.init:
        parent = run.settings()
    else:
        parent = models.read_model(config.init)[0]
    plugins.require_trust(config.init, parent.parts, config.trust)
    kept = {name: getattr(parent, name) for name in ARCHITECTURE}
    for name, value in config.typed.items():
        if kept.get(name, value) != value and name not in unused_settings(parent):
            raise CaptioningError(
                f"{config.init} has {flag(name)} {kept[name]}, and fine-tuning keeps a model's "
                f"architecture. Leave out {flag(name)} {value}."
            )
    if parent.tokenizer != DEFAULTS["tokenizer"]:
        kept["tokenizer"] = parent.tokenizer
    if not models.is_elided(parent.encoder_weights):
        kept["encoder_weights"] = parent.encoder_weights
    return kept


def unused_in(config: Config) -> dict[str, str]:
    """The settings that were typed and would do nothing, each with the reason."""
    refuse_conflicts(settings := resolve(config))
    return {name: why for name, why in unused_settings(settings).items() if name in config.typed}


def normalised(config: Config, quiet: Container[str] = ()) -> Config:
    """With absolute paths, so that a run works from any folder, and with nothing that is unused.

    It warns of each unused setting that is not in `quiet`.
    """
    names = ["images", "encoder_weights", "cache", "out"]
    names += ["init"] if config.init and models.is_path(config.init) else []
    paths: dict[str, Any] = {
        k: os.path.expanduser(v) for k, v in config.typed.items() if k in names
    }
    paths |= {name: os.path.abspath(path) for name, path in paths.items() if name != "out"}
    paths["data"] = absolute(config.data or DEFAULTS["data"])
    config = config.replace(**paths, more_data=tuple(map(absolute, config.more_data or ())))
    for name, reason in (unused := unused_in(config)).items():
        if name not in quiet:
            log.warning("%s does nothing here: %s.", flag(name), reason)
    return config.without(*unused)


def label_of(config: Config) -> str:
    """Such as hard-dot-seed1. It leaves out a setting that would be the same for any data."""
    from_data, settings = recipe(_placeholder(config)), resolve(config)
    given: dict[str, Any] = {} if config.preset == "default" else {"preset": config.preset}
    for name, value in config.typed.items():
        open_ended = name in from_data and name not in config.preset_settings
        if open_ended or name in ("init", "out") or resolve(config.without(name)) != settings:
            given[name] = value
    if config.recipe_images:
        given["recipe_images"] = config.recipe_images
    return naming.settings_name(settings.attention, given)


def arm_of(config: Config) -> str:
    """The label that a run shares with its other seeds and sizes."""
    return label_of(config.without("seed", "train_images", "recipe_images"))


def default_folder(config: Config, root: Path = Path("runs")) -> Path:
    """Its name ends in a hash if a run that reads other files, or reads them otherwise, has it."""
    settings = resolve(config)
    run = Run(root / f"{naming.source_name(settings)}-{label_of(config)}")
    unnamed = sorted({*naming.UNNAMED, "init"})
    if run.config_file.exists() and run.settings().differences(settings).keys() & unnamed:
        digest = naming.short_hash([getattr(settings, name) for name in unnamed])
        return run.folder.with_name(f"{run.folder.name}-{digest}")
    return run.folder

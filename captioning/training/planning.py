"""From what the user typed to a run's settings, its name and its folder.

`resolve` merges these layers, of which a later one overrules an earlier one:

1. The defaults in the table of settings.
2. The recipe for the size and the captions of the data.
3. The defaults of the chosen parts, such as an encoder's image size.
4. The run that --config names.
5. The preset.
6. The architecture of the model that --init names.
7. The user's flags.
"""

import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from captioning.config.options import Config
from captioning.config.settings import ARCHITECTURE, DEFAULTS, Settings, Source, flag
from captioning.data.sources import absolute
from captioning.encoders.networks import default_grid, default_size
from captioning.model import find_decoder
from captioning.runs import models, naming
from captioning.runs.folder import Run
from captioning.system import plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.training import repeating
from captioning.training.conflicts import OF_HARD, refuse_conflicts, unused_settings
from captioning.training.estimators import find_estimator
from captioning.training.recipe import DataStats, recipe

READOUTS = {"hard": {"readout": "argmax"}, "random": {"readout": "sample"}}
# Any decoder but `votes` may feed what it reads into its state, so that a cell affects later words.
RECURRENT_CELLS = {"estimator": "leave-one-out", "discount": 0.5}
TILES_A_SIDE = 4
BRING_DEFAULTS = {"attention", "encoder", "image_size", "tiles", "decoder", "estimator"}
FOLLOW_PARTS = ("readout", "image_size", "grid", *OF_HARD)


def resolve(config: Config, data: DataStats | None = None) -> Settings:
    """Merges the layers into a run's settings.

    Without `data`, the recipe's values are placeholders. That is enough to read the data and to
    name a run. For the settings that a run would really have, see `captioning.prepare`.
    """
    chosen, asked = DEFAULTS | recipe(data or _placeholder(config)), _asked(config)
    return Settings(**(chosen | _of_parts(chosen | asked, asked) | asked))


def chosen_from_data(config: Config, data: DataStats) -> dict[str, Any]:
    """The values of the recipe that no later layer overrules."""
    asked = _asked(config)
    return {name: value for name, value in recipe(data).items() if name not in asked}


def _asked(config: Config) -> dict[str, Any]:
    """The layers that come from the user, directly or through a name."""
    return _from_original(config) | config.preset_settings | _from_parent(config) | config.typed


def _placeholder(config: Config) -> DataStats:
    return DataStats(
        scenes=config.data in (None, "scenes"), wording="free" if config.init else None
    )


def _of_parts(values: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that go with the kind of attention, the encoder, decoder and estimator."""
    own: dict[str, Any] = dict(READOUTS.get(values["attention"], {}))
    own["image_size"] = size = asked.get("image_size") or default_size(values["encoder"])
    own["grid"] = TILES_A_SIDE if values["tiles"] else default_grid(values["encoder"], size)
    if not find_decoder(values["decoder"]).gives_cell_log_probs():
        own |= RECURRENT_CELLS
    if values["attention"] == "hard":
        own |= find_estimator((dict(values) | own | dict(asked))["estimator"]).defaults
    return own


def _from_original(config: Config) -> dict[str, Any]:
    """The settings of the run that --config names.

    If a flag replaces one of that run's parts, the settings that only had the old part's defaults
    are left open. So `train hard --config` of a soft run gets hard attention's own read-out.
    """
    if not config.config:
        return {}
    inherited = repeating.inherited_settings(config)
    original = repeating.read_original(config).settings
    if not repeating.changed_settings(config, original) & BRING_DEFAULTS:
        return inherited
    values = vars(original)
    defaults = DEFAULTS | _of_parts(values, {"estimator": original.estimator})
    at_default = [name for name in FOLLOW_PARTS if values[name] == defaults[name]]
    return {name: value for name, value in inherited.items() if name not in at_default}


def _from_parent(config: Config) -> dict[str, Any]:
    """The settings that fine-tuning takes from the model of --init, or from a begun run."""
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
    if parent.attention == config.attention:
        kept["readout"] = parent.readout
    if not models.is_elided(parent.encoder_weights):
        kept["encoder_weights"] = parent.encoder_weights
    return kept


def unused_in(config: Config) -> dict[str, str]:
    """The settings that were typed and would do nothing, each with the reason."""
    settings = resolve(config)
    refuse_conflicts(settings)
    return {name: why for name, why in unused_settings(settings).items() if name in config.typed}


def normalised(config: Config, quiet: Container[str] = ()) -> Config:
    """Makes paths absolute, so that a run works from any folder, and drops unused settings.

    It warns of each unused setting that is not in `quiet`.
    """
    if config.config:  # other code asks the config itself for the attention, the data and --init
        inherited, asked = _from_original(config), config.preset_settings | config.typed
        own = ("attention", "init", *vars(Source()))
        config = config.replace(
            **{k: x for k, x in inherited.items() if k in own and k not in asked}
        )
    names = ["images", "encoder_weights", "cache", "out"]
    names += ["init"] if config.init and models.is_path(config.init) else []
    paths: dict[str, Any] = {
        k: os.path.expanduser(v) for k, v in config.typed.items() if k in names
    }
    paths |= {name: os.path.abspath(path) for name, path in paths.items() if name != "out"}
    paths["data"] = absolute(config.data or DEFAULTS["data"])
    config = config.replace(**paths, more_data=tuple(map(absolute, config.more_data or ())))
    unused = unused_in(config)
    for name, reason in unused.items():
        if name not in quiet:
            log.warning("%s does nothing here: %s.", flag(name), reason)
    return config.without(*unused)


def label_of(config: Config) -> str:
    """Names a run after its flags, as in hard-dot-seed1. Flags that change nothing are left out."""
    from_data, settings = recipe(_placeholder(config)), resolve(config)
    given: dict[str, Any] = {} if config.preset == "default" else {"preset": config.preset}
    for name, value in config.typed.items():
        # Such a flag counts even at its placeholder's value, as the data might have given another.
        depends_on_data = name in from_data and name not in config.preset_settings
        always = not config.config and (depends_on_data or name == "init")
        if always or name == "out" or resolve(config.without(name)) != settings:
            given[name] = value
    if config.recipe_images:
        given["recipe_images"] = config.recipe_images
    first: str = settings.attention
    if config.config:
        original = repeating.read_original(config)
        same = original.settings.attention == settings.attention
        first = original.provenance["arm"] if same else f"{first}-like-{original.provenance['arm']}"
    return naming.settings_name(first, given)


def arm_of(config: Config) -> str:
    """The name that a run shares with its other seeds and sizes."""
    return config.arm or label_of(config.without("seed", "train_images", "recipe_images"))


def default_folder(config: Config, root: Path = Path("runs")) -> Path:
    """The folder for a run that has no --out, named after its data and flags.

    The name cannot show everything. So if it is taken by a run that read other files, or that used
    another version of a plug-in, a hash of those is added to it.
    """
    settings = resolve(config)
    name = f"{naming.source_name(settings)}-{label_of(config)}{'-repeat' if config.config else ''}"
    run = Run(root / name)
    if not run.config_file.exists():
        return run.folder
    begun, unnamed = run.settings(), sorted({*naming.UNNAMED, "init"})
    own_plugins = list(filter(plugins.is_plugin, settings.training_parts))
    other_plugins = own_plugins != list(filter(plugins.is_plugin, begun.training_parts))
    edited = not other_plugins and plugins.edited_sources(own_plugins, run.provenance()["plugins"])
    if not (other_plugins or edited or begun.differences(settings).keys() & unnamed):
        return run.folder
    hidden = [getattr(settings, name) for name in unnamed]
    if own_plugins:
        hidden += [own_plugins, sorted(plugins.source_hashes(own_plugins).items())]
    folder = root / f"{name}-{naming.short_hash(hidden)}"
    if edited:
        log.info("%s has been edited since %s, so this run is %s.", edited[0], run.folder, folder)
    return folder

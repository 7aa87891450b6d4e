"""From MODEL, as a user names it, to a model file and what it holds.

A model file is made to be shared, so it keeps only the last part of each path. The whole paths are
in the run's config.json. For a file that is copied out of its run, they are also kept in the
cache, under a hash that the file holds.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypedDict

from torch import Tensor

from captioning.config.settings import Settings
from captioning.runs.folder import Run
from captioning.runs.formats import parse_settings, read_tensors, serialise
from captioning.system import files, hub, plugins
from captioning.system.errors import CaptioningError

FILE = "model.safetensors"
DEMO_FOLDER = Path(__file__).parents[1] / "demo"
SMALL_DEMOS = ("demo-soft", "demo-hard")  # their encoder is a short download
DEMOS = (*SMALL_DEMOS, "demo-best")
PATH_SETTINGS = ("data", "images", "init", "encoder_weights")
ELIDED = ".../"  # stands for the folders of a path
COCO_CREDIT = (
    "COCO (Lin et al. 2014): the captions are CC BY 4.0, and each photograph has its own Flickr "
    "licence."
)


def is_path(model: str | Path) -> bool:
    """Whether `model` is a local path. A local model hides a demo model of the same name."""
    if str(model) in DEMOS:
        return os.path.isfile(model) or Path(model, FILE).is_file()
    return not hub.is_address(str(model))


def model_file(model: str | Path) -> Path:
    """The model file of a run folder, a file, a demo model, or hf://owner/name once fetched."""
    if is_path(model):
        return Path(model, FILE) if Path(model).is_dir() else Path(model)
    if str(model) in DEMOS:
        return DEMO_FOLDER / f"{model}.safetensors"
    return hub.fetch_file(str(model), FILE)


def labels(models: list[str]) -> list[str]:
    """A short name for each, or its whole name where two would be alike."""

    def short(model: str) -> str:
        path = Path(os.path.abspath(model))
        return path.parent.name if path.name == FILE else path.name.removesuffix(".safetensors")

    names = [short(model) for model in models]
    return [m if names.count(name) > 1 else name for name, m in zip(names, models, strict=True)]


def read_model(model: str | Path) -> tuple[Settings, dict[str, Tensor], dict[str, Any]]:
    """Returns a model's settings, tensors and header. It imports no plug-in."""
    file = model_file(model)
    if not file.is_file():
        raise CaptioningError(
            f"{file} does not exist. Give a model file, a run folder that has trained for an "
            f"epoch, {', '.join(DEMOS)} or hf://owner/name."
        )
    tensors, header = read_tensors(file, "model")
    return _with_local_paths(parse_settings(header, file), header, file), tensors, header


def is_elided(path: str | None) -> bool:
    return str(path).startswith(ELIDED)


def shareable(settings: Settings, remember: bool = True) -> dict[str, Any]:
    """The settings for a model file's header, with each path cut down to its last part.

    With `remember`, the whole paths are kept in the cache, so that this machine can find them.
    """
    config = asdict(replace(settings, out=None, cache=None))
    whole = {name: config[name] for name in PATH_SETTINGS if _is_absolute(config[name] or "")}
    config |= {name: _elided(path) for name, path in whole.items()}
    if any(map(_is_absolute, settings.more_data)):
        whole["more_data"] = settings.more_data
        config["more_data"] = [_elided(data) for data in settings.more_data]
    config["loss"] = [_with_elided_arguments(term) for term in settings.loss]
    config["estimator"] = _with_elided_arguments(settings.estimator)
    if not (whole and remember):
        return {"config": config}
    key = hashlib.sha256(json.dumps(whole).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):  # the user's own cache may be unwritable, and unused
        if not _paths_file(key).exists():
            files.write_json(_paths_file(key), whole)
    return {"config": config, "paths": key}


def shared_file(
    settings: Settings, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> bytes:
    """Serialises what `read_model` returned, in the current format and without local paths."""
    kept = {k: v for k, v in header.items() if k not in ("format_version", "paths")}
    return serialise("model", tensors, kept | shareable(settings, remember=False))


class Origin(TypedDict):
    """Where a model came from, with no path of this machine."""

    name: str
    data: list[str]
    credit: str | None


def origin(model: str, settings: Settings) -> Origin:
    """Describes `model`, whose settings are given, for the card of a model fine-tuned from it."""
    from captioning.data import coco  # the readers are slow to import

    data = (settings.data, *settings.more_data)
    credit = settings.credit or (COCO_CREDIT if all(map(coco.NAME.fullmatch, data)) else None)
    names = [_elided(name).removeprefix(ELIDED) for name in data]
    name = model if hub.is_address(model) else labels([model])[0]
    return Origin(name=name, data=names, credit=credit)


def _with_local_paths(settings: Settings, header: Mapping[str, Any], file: Path) -> Settings:
    """Restores the whole paths where they are known. Encoder weights may lie beside the model."""
    known: dict[str, Any] = {}
    key = str(header.get("paths", ""))
    if key.isalnum():
        with contextlib.suppress(CaptioningError):
            run = Run(file.parent)
            own = run.config_file.exists() and file == run.model_file
            known = asdict(run.settings()) if own else files.read_json(_paths_file(key))
    elided = [name for name in PATH_SETTINGS if is_elided(getattr(settings, name))]
    elided += ["more_data"] if any(map(is_elided, settings.more_data)) else []
    found: dict[str, Any] = {name: known[name] for name in elided if known.get(name)}
    if "encoder_weights" in elided and not os.path.exists(found.get("encoder_weights", "")):
        beside = file.absolute().parent / PureWindowsPath(str(settings.encoder_weights)).name
        found |= {"encoder_weights": str(beside)} if beside.is_file() else {}
    return replace(settings, **found)


def _with_elided_arguments(name: str) -> str:
    """Shortens the paths among the arguments of a plug-in that captioning will not need."""
    if not plugins.is_plugin(name):
        return name
    target, arguments = plugins.parse("The plug-in", name)
    texts = {key: _elided(value) for key, value in arguments.items() if isinstance(value, str)}
    return str(plugins.Plugin(target, arguments | texts))


def _elided(path: str) -> str:
    return ELIDED + PureWindowsPath(path).name if _is_absolute(path) else path


def _is_absolute(path: str) -> bool:
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()


def _paths_file(key: str) -> Path:
    return files.cache_folder() / "paths" / f"{key}.json"

"""A model file is made to be shared, so it holds no path of the machine that trained it.

It has each path's last part alone. The whole paths are in the run's config.json. For a file that
is copied out of its run, they are also noted in the cache, under a hash that the file holds.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from captioning import files
from captioning.errors import CaptioningError
from captioning.runs.folder import Run
from captioning.settings import Settings

NAMES = ("data", "images", "init", "encoder_weights")
ELIDED = ".../"


def is_elided(path: str | None) -> bool:
    return str(path).startswith(ELIDED)


def shareable(settings: Settings, remember: bool = True) -> dict[str, Any]:
    """The part of a model file's header that holds its settings."""
    config = asdict(replace(settings, out=None, cache=None))
    whole = {name: config[name] for name in NAMES if _is_absolute(config[name] or "")}
    config |= {name: ELIDED + PureWindowsPath(path).name for name, path in whole.items()}
    if not (whole and remember):
        return {"config": config}
    key = hashlib.sha256(json.dumps(whole).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):  # the user's own cache may be unwritable, and unused
        if not _note(key).exists():
            files.write_json(_note(key), whole)
    return {"config": config, "paths": key}


def restored(settings: Settings, header: Mapping[str, Any], file: Path) -> Settings:
    """With the paths that this machine knows. An encoder's weights may lie beside the model."""
    known: dict[str, Any] = {}
    if str(key := header.get("paths", "")).isalnum():
        with contextlib.suppress(CaptioningError):
            run = Run(file.parent)
            own = run.config_file.exists() and file == run.model_file
            known = asdict(run.settings()) if own else files.read_json(_note(key))
    elided = [name for name in NAMES if is_elided(getattr(settings, name))]
    found: dict[str, Any] = {name: known[name] for name in elided if known.get(name)}
    if "encoder_weights" in elided and not os.path.exists(found.get("encoder_weights", "")):
        beside = file.absolute().parent / PureWindowsPath(str(settings.encoder_weights)).name
        found |= {"encoder_weights": str(beside)} if beside.is_file() else {}
    return replace(settings, **found)


def _is_absolute(path: str) -> bool:
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()


def _note(key: str) -> Path:
    return files.cache_folder() / "paths" / f"{key}.json"

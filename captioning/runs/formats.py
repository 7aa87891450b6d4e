"""The formats of a run's files, and the way up from earlier versions.

Version 2 adds settings, and keeps an estimator's state under its own name. Weights have kept
their names.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from captioning.config.settings import Settings
from captioning.system import files
from captioning.system.errors import CaptioningError

FORMAT_VERSION = 2
MARK = "show-attend-tell"  # the key of our header in a safetensors file
VERSION_1 = {"decoder": "xu", "grid": None, "precision": "fp32", "decay_everything": True}
READOUTS_OF_VERSION_1 = {"hard": "argmax", "random": "sample"}


def write_record(path: Path, content: Mapping[str, Any], indent: int | None = 1) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **content}, indent)


def read_record(path: Path) -> dict[str, Any]:
    return _checked(files.read_json(path), path)


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    metadata = {MARK: json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **header})}
    content = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    files.write_bytes(path, safetensors.torch.save(content, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A safetensors file holds numbers and text alone, so opening one runs no code."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = _checked(json.loads((file.metadata() or {}).get(MARK, "null")), path)
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, ValueError) as error:
        raise CaptioningError(
            f"{path} is cut short, or is not a show-attend-tell {kind} ({error}). "
            "Copy the file again, or train anew in another folder."
        ) from error
    if header.get("kind") != kind:
        raise CaptioningError(f"{path} is not a {kind}. Give the run's folder instead.")
    if header["format_version"] == 1 and "objective.baseline" in tensors:
        tensors["objective.estimator.baseline"] = tensors.pop("objective.baseline")
    return tensors, header


def parse_settings(record: Mapping[str, Any], path: Path) -> Settings:
    """From a run's config.json, or a model file's header."""
    try:
        given = dict(record["config"])
        if record["format_version"] == 1:
            readout = READOUTS_OF_VERSION_1.get(given["attention"], "expected")
            given |= VERSION_1 | {"readout": readout}
        settings = Settings(**given)
        settings.as_config()  # which checks each value
    except (KeyError, TypeError, ValueError, CaptioningError) as error:
        raise CaptioningError(
            f"The settings in {path} are damaged ({error}). Restore the file."
        ) from error
    return settings


def _checked(record: Any, path: Path) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(version := record.get("format_version"), int):
        raise CaptioningError(
            f"{path} was not written by show-attend-tell. Give a run of `captioning train`."
        )
    if version > FORMAT_VERSION:
        raise CaptioningError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade show-attend-tell."
        )
    return record

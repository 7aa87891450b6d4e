"""A run's files: JSON records and safetensors, each marked with its format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from captioning.config.settings import TABLE, Settings
from captioning.runs.migrations import FORMAT_VERSION, upgrade
from captioning.system import files
from captioning.system.errors import CaptioningError

MARK = "show-attend-tell"  # the key of our header in a safetensors file


def write_record(path: Path, content: Mapping[str, Any], indent: int | None = 1) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **content}, indent)


def read_record(path: Path) -> dict[str, Any]:
    return _current(files.read_json(path), {}, path)


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    files.write_bytes(path, serialise(kind, tensors, header))


def serialise(kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    metadata = {MARK: json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **header})}
    content = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(content, metadata)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A safetensors file holds numbers and text alone, so opening one runs no code."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(MARK, "null"))
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, ValueError) as error:
        raise CaptioningError(
            f"{path} is cut short, or is not a show-attend-tell {kind} ({error}). "
            "Copy the file again, or train anew in another folder."
        ) from error
    if _current(header, tensors, path).get("kind") != kind:
        raise CaptioningError(f"{path} is not a {kind}. Give the run's folder instead.")
    return tensors, header


def parse_settings(record: Mapping[str, Any], path: Path) -> Settings:
    """Reads the settings in a config.json or a model file's header. A missing one is an error."""
    try:
        return Settings(**{name: record["config"][name] for name in TABLE})
    except KeyError as error:
        raise CaptioningError(f"The settings in {path} lack {error}. Restore the file.") from error
    except (TypeError, CaptioningError) as error:
        raise CaptioningError(
            f"The settings in {path} are damaged ({error}). Restore the file."
        ) from error


def _current(record: Any, tensors: dict[str, Tensor], path: Path) -> dict[str, Any]:
    """`record` and `tensors`, brought up to the current format in place."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise CaptioningError(
            f"{path} was not written by show-attend-tell. Give a run of `captioning train`."
        )
    if version > FORMAT_VERSION:
        raise CaptioningError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade show-attend-tell."
        )
    try:
        upgrade(record, tensors, path)
    except (KeyError, TypeError, ValueError) as error:
        raise CaptioningError(f"{path} is damaged ({error!r}). Restore the file.") from error
    return record

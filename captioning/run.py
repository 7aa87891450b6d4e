"""The run folder, and the versioned formats of its files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from captioning import files
from captioning.config import Config
from captioning.errors import CaptioningError

FORMAT_VERSION = 1
MARK = "show-attend-tell"  # the key of our header in a safetensors file


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        if not (run := cls(Path(path))).config_file.is_file():
            cause = "it has no config.json" if run.folder.exists() else "it does not exist"
            raise CaptioningError(
                f"{path} is not a run folder: {cause}. Give a folder that `captioning train` "
                "made, such as runs/scenes-soft."
            )
        return run

    @property
    def config_file(self) -> Path:
        return self.folder / "config.json"

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def model_file(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.folder / "last.safetensors"

    @property
    def summary_file(self) -> Path:
        """Written last of all, so it marks a finished run."""
        return self.folder / "summary.json"

    @property
    def evaluations(self) -> Path:
        return self.folder / "eval"

    @property
    def overlays(self) -> Path:
        return self.folder / "figures" / "overlays"

    @property
    def finished(self) -> bool:
        return self.summary_file.exists()

    def create(self, config: Config, provenance: Mapping[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "config": asdict(config)}
        files.write_json(self.config_file, record | {"provenance": provenance})

    def config(self) -> Config:
        return parse_config(read_record(self.config_file), self.config_file)

    def provenance(self) -> dict[str, Any]:
        return read_record(self.config_file)["provenance"]

    def summary(self) -> dict[str, Any]:
        return read_record(self.summary_file)

    def metrics(self) -> list[dict[str, Any]]:
        lines = files.read_text(self.metrics_file).splitlines()
        return [files.parse_json(line, self.metrics_file) for line in lines]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out, and clear away what a killed one left half written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise CaptioningError(
                f"Another process is training in {self.folder}. Wait for it, or give another --out."
            ) from None
        with lock:
            for leftover in self.folder.rglob(".partial-*"):
                leftover.unlink()
            yield


def write_record(path: Path, content: Mapping[str, Any], indent: int | None = 1) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **content}, indent)


def read_record(path: Path) -> dict[str, Any]:
    return _checked(files.read_json(path), path)


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    metadata = {MARK: json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **header})}
    content = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with files.atomic(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(content, metadata))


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
    return tensors, header


def parse_config(record: Mapping[str, Any], path: Path) -> Config:
    try:
        return Config(**record["config"])
    except (KeyError, TypeError, CaptioningError) as error:
        raise CaptioningError(
            f"The settings in {path} are damaged ({error}). Restore the file."
        ) from error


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

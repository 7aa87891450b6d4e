"""The run folder, and the record of what produced it."""

import hashlib
import json
import os
import platform
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from captioning import __version__
from captioning.config.settings import Settings
from captioning.runs import migrations
from captioning.runs.formats import parse_settings, read_record, read_tensors, write_record
from captioning.system import distributed, files
from captioning.system.console import log
from captioning.system.errors import CaptioningError


class Run:
    """The paths in a run folder, and the reading and writing of its records."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file = folder / "config.json"
        self.metrics_file = folder / "metrics.jsonl"
        self.model_file = folder / "model.safetensors"
        self.checkpoint_file = folder / "last.safetensors"
        self.start_file = folder / "start.safetensors"  # a copy of --init, which may change later
        self.summary_file = folder / "summary.json"  # written last, so it marks a finished run
        self.evaluations = folder / "eval"
        self.earlier = folder / "earlier"  # the results from before each `resume --epochs`
        self.overlays = folder / "figures" / "overlays"

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        run = cls(Path(path))
        if not run.config_file.is_file():
            cause = "it has no config.json" if run.folder.exists() else "it does not exist"
            raise CaptioningError(
                f"{path} is not a run folder: {cause}. Give a folder that `captioning train` "
                "made, such as runs/scenes-soft."
            )
        return run

    @property
    def finished(self) -> bool:
        return self.summary_file.exists()

    def create(self, settings: Settings, provenance: Mapping[str, Any]) -> None:
        write_record(self.config_file, {"config": asdict(settings), "provenance": provenance})

    def amend(
        self, settings: Mapping[str, Any], provenance: Mapping[str, Any] | None = None
    ) -> None:
        """Changes some settings, such as where the data is. The file keeps its format version."""
        record = files.read_json(self.config_file)
        record["config"] |= settings
        record["provenance"] |= provenance or {}
        write_record(self.config_file, record)

    def reopen(self) -> Path:
        """Makes a finished run unfinished, after copying its results. Returns the copy's folder.

        The copy is a finished run of its own, without a checkpoint. The summary is copied last and
        deleted last, so a kill at any point leaves the results whole in at least one place.
        """
        copy = self.earlier / f"epochs-{self.summary()['epochs']}"
        results = [self.config_file, self.metrics_file, self.model_file]
        results += [*self.evaluations.glob("[!.]*"), *self.overlays.glob("[!.]*")]
        for file in filter(Path.is_file, [*results, self.summary_file]):
            files.write_bytes(copy / file.relative_to(self.folder), file.read_bytes())
        self.summary_file.unlink()
        return copy

    def settings(self) -> Settings:
        return parse_settings(read_record(self.config_file), self.config_file)

    def words(self, captions: Iterable[str]) -> list[str]:
        """The vocabulary of the run's saved weights, or [] if it has saved none yet.

        Some earlier formats need the training `captions` to rebuild it.
        """
        for file, kind in ((self.model_file, "model"), (self.checkpoint_file, "checkpoint")):
            if file.exists():
                words = read_tensors(file, kind)[1].get("words")
                return words or migrations.rebuild_words(self.config_file, captions)
        return []

    def provenance(self) -> dict[str, Any]:
        return read_record(self.config_file)["provenance"]

    def details(self, evaluation: str) -> list[dict[str, Any]]:
        """Returns each image's caption, maps and scores from an evaluation, such as "test"."""
        return read_record(self.evaluations / f"{evaluation}-details.json")["images"]

    def summary(self) -> dict[str, Any]:
        return read_record(self.summary_file)

    def metrics(self) -> list[dict[str, Any]]:
        rows = []
        for number, line in enumerate(self.metrics_file.read_bytes().splitlines(), 1):
            try:
                rows.append(json.loads(line))
            except ValueError:
                log.warning("%s: row %d is cut short, and is left out.", self.metrics_file, number)
        return rows

    def _drop_cut_row(self) -> None:
        """Removes a half-written last row, to which the next row would otherwise be joined."""
        content = self.metrics_file.read_bytes()
        whole = content.rfind(b"\n") + 1
        if whole < len(content):
            log.warning("%s: its last row is cut short, and is left out.", self.metrics_file)
            os.truncate(self.metrics_file, whole)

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
            for folder in (self.folder, self.evaluations, self.overlays):
                files.remove_partial_files(folder)
            if self.metrics_file.exists() and not self.finished:
                self._drop_cut_row()
            yield


def provenance(records: Iterable[object], encoder: str, device: torch.device) -> dict[str, Any]:
    """Describes what a run is made from: a digest of the data, the encoder and the software.

    `records` are the data, in any form that JSON takes, and `encoder` is `Encoder.identity`.
    """
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record).encode())
    return {
        "data": digest.hexdigest()[:16],
        "encoder": encoder,
        "commit": _commit(),
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "captioning": __version__,
        },
        "device": str(device),
        "threads": torch.get_num_threads(),
        "processes": distributed.size(),
    }


def _commit() -> str | None:
    """The git commit of this package, if it runs from a checkout."""
    git = ["git", "--git-dir", str(Path(__file__).parents[2] / ".git"), "rev-parse", "HEAD"]
    try:
        return subprocess.run(git, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None

"""`metrics.jsonl`, which is the record, and its mirror in Weights & Biases."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from captioning import distributed, files
from captioning.result import Caption
from captioning.runs.folder import Run
from captioning.settings import Settings
from captioning.training.checkpoint import Progress
from captioning.training.mirror import Mirror
from captioning.viz import overlays


class Tracker:
    """Writes each row to the file and to W&B, on rank 0."""

    def __init__(self, run: Run, settings: Settings, progress: Progress) -> None:
        self._file, self._progress, self._rows = run.metrics_file, progress, 0
        if distributed.is_main():  # rows after the last checkpoint are about to be made again
            with self._file.open("ab") as file:
                file.truncate(min(progress.metrics_bytes, file.tell()))
            self._rows = self._file.read_bytes().count(b"\n")
        progress.wandb_id = (
            os.environ.get("WANDB_RUN_ID") or progress.wandb_id or uuid.uuid4().hex[:12]
        )
        self.mirror = Mirror(
            settings.wandb,
            run.folder,
            id=progress.wandb_id,
            name=os.environ.get("WANDB_NAME", run.folder.absolute().name),
            job_type=settings.attention,
            config=asdict(settings),
        )

    def log(self, row: Mapping[str, Any]) -> None:
        if distributed.is_main():
            with files.naming_failures(self._file), self._file.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")
                self._progress.metrics_bytes = file.tell()
        self.mirror.log(row, 2 * self._rows)  # the odd numbers are for pictures
        self._rows += 1

    def show(self, step: int, captions: Sequence[Caption]) -> None:
        """Overlays that go with the last row."""
        if self.mirror.active:
            pictures = overlays.same_size([caption.overlay() for caption in captions])
            texts = [caption.text for caption in captions]
            self.mirror.log_pictures(step, texts, pictures, 2 * self._rows - 1)

"""`metrics.jsonl`, which is the record, and its mirror in Weights & Biases."""

import json
import netrc
import os
import shlex
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from PIL import Image

from captioning import distributed
from captioning.console import log
from captioning.runs.folder import Run
from captioning.settings import Settings
from captioning.training.checkpoint import Progress

HOSTS = {"api.wandb.ai", "api.forge.coreweave.com"}


def sweep_run_id() -> str | None:
    """The id that a sweep's agent has given this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def choose_mode(asked: str) -> str:
    """online, offline or off. It never asks the user or the server."""
    if asked == "auto":
        modes = {"disabled": "off", "offline": "offline", "dryrun": "offline"}
        asked = modes.get(os.environ.get("WANDB_MODE", ""), "auto")
    if asked in ("off", "offline"):
        return asked
    if _has_key():
        return "online"
    if asked == "online":
        log.warning("There is no W&B key, so this run is logged offline. `wandb login` sets one.")
    return "offline"


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    own = urlparse(os.environ.get("WANDB_BASE_URL", "")).netloc
    try:
        return bool(({own} if own else HOSTS) & netrc.netrc(os.environ.get("NETRC")).hosts.keys())
    except (OSError, netrc.NetrcParseError):
        return False


class Mirror:
    """One W&B run. If W&B fails, it warns once and goes quiet."""

    def __init__(self, mode: str, folder: Path, **identity: Any) -> None:
        self._run: Any = None
        self._mode = choose_mode(mode) if distributed.is_main() else "off"
        if self._mode == "off":
            return
        with self._guarded():
            import wandb

            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "show-attend-tell"),
                dir=folder,
                mode="online" if self._mode == "online" else "offline",
                resume="allow" if self._mode == "online" else None,
                settings=wandb.Settings(silent=True, console="off", init_timeout=30),
                **identity,
            )
            # W&B drops a row whose own step goes back, as it may on resuming, so we plot by ours.
            self._run.define_metric("*", step_metric="step")
            if self._mode == "online":
                log.info("W&B: %s", self._run.url)

    @property
    def active(self) -> bool:
        return self._run is not None

    def log(self, row: Mapping[str, Any]) -> None:
        self._send(lambda wandb: dict(row))

    def log_pictures(
        self, step: int, texts: Sequence[str], pictures: Sequence[Image.Image]
    ) -> None:
        self._send(
            lambda wandb: {
                "step": step,
                "overlays": [
                    wandb.Image(image, caption=text, file_type="jpg")
                    for text, image in zip(texts, pictures, strict=True)
                ],
            }
        )

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self._send(lambda wandb: {name: wandb.Table(columns=list(columns), data=list(rows))})

    def close(self, failed: bool = False) -> None:
        if (run := self._run) is not None:
            with self._guarded():
                folder = Path(run.dir).parent
                run.finish(exit_code=int(failed))
                if self._mode == "offline":
                    log.info(
                        "W&B logged offline. To upload: wandb sync %s", shlex.quote(str(folder))
                    )
            self._run = None

    def _send(self, row: Callable[[Any], dict[str, Any]]) -> None:
        if self._run is not None:
            with self._guarded():
                import wandb

                self._run.log(row(wandb))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # nothing that W&B does may end a run
            log.warning("W&B failed (%s). The run goes on; metrics.jsonl has every row.", error)
            self._run = None


class Tracker:
    """Writes each row to the file and to W&B, on rank 0."""

    def __init__(self, run: Run, settings: Settings, progress: Progress) -> None:
        self._file, self._progress = run.metrics_file, progress
        if distributed.is_main():  # rows after the last checkpoint are about to be made again
            with self._file.open("ab") as file:
                file.truncate(min(progress.metrics_bytes, file.tell()))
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
            with self._file.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")
                self._progress.metrics_bytes = file.tell()
        self.mirror.log(row)

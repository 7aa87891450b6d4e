"""Logging a run: `metrics.jsonl` is the record, and Weights & Biases gets a copy."""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from PIL import Image

from captioning.config.settings import Settings
from captioning.data.sources import is_built_in
from captioning.inference.caption import Caption
from captioning.runs.folder import Run
from captioning.runs.naming import shortened
from captioning.system import distributed, files
from captioning.system.console import log, quoted
from captioning.training.resume import Progress
from captioning.viz import overlays

INIT_SECONDS, FINISH_SECONDS = 30, 120
LONGEST_NAME = 39  # of a run, so that W&B's sidebar shows it whole
OF_ATTENTION = ("entropy", "gate", "penalty", "val_cells_read", "val_one_cell")


def wandb_key(key: str) -> str:
    """A key of metrics.jsonl, in the section of W&B's page where it belongs."""
    if key in ("step", "epoch"):
        return key
    if key in OF_ATTENTION:
        return f"attention/{key}"
    return key.replace("_", "/", 1) if key.startswith(("val_", "test_")) else f"train/{key}"


def sweep_run_id() -> str | None:
    """The id that a sweep's agent has given this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def choose_mode(asked: str) -> str:
    """online, offline or off, by wandb's own settings. It never asks the user or the server."""
    if asked in ("off", "offline"):
        return asked
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.wbauth import read_netrc_auth

    settings = wandb_setup.singleton().settings  # from its variables and its settings files
    if asked == "auto" and settings.mode in ("disabled", "offline", "dryrun"):
        return "off" if settings.mode == "disabled" else "offline"
    if settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url):
        return "online"
    if asked == "online":
        log.warning("There is no W&B key, so this run is logged offline. `wandb login` sets one.")
    return "offline"


class WandbRun:
    """If W&B fails, it warns once and goes quiet.

    Offline, each start of a run has a folder, and `wandb sync` joins them. So that no row is in
    two of them, rows wait for `commit`, and are numbered by the caller.
    """

    def __init__(self, mode: str, folder: Path, **identity: Any) -> None:
        self._run: Any = None
        self._borrowed, self._offline = False, False
        self._waiting: list[tuple[int | None, dict[str, Any]]] = []
        with self._guarded():
            if distributed.is_main() and (mode := choose_mode(mode)) != "off":
                self._open(mode, folder, identity)

    def _open(self, mode: str, folder: Path, identity: dict[str, Any]) -> None:
        import wandb

        if wandb.run and wandb.run.id == sweep_run_id():  # the agent's run, which its caller ends
            self._run, self._borrowed = wandb.run, True
            return
        self._offline = mode == "offline"
        if wandb.run and identity.get("id") in (None, wandb.run.id):
            identity["id"] = uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "show-attend-tell"),
            dir=folder,
            mode="offline" if self._offline else "online",
            resume=None if self._offline else "allow",
            reinit="create_new",  # beside any run that the caller has open
            settings=wandb.Settings(
                silent=True,
                console="off",
                init_timeout=INIT_SECONDS,
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
            ),
            **identity,
        )
        # W&B drops a row whose own step goes back, as it may on resuming, so we plot by ours.
        self._run.define_metric("*", step_metric="step")
        if not self._offline:
            log.info("W&B: %s", self._run.url)

    @property
    def active(self) -> bool:
        return self._run is not None

    def log(self, row: Mapping[str, Any], number: int) -> None:
        self._send(lambda wandb: dict(row), number)

    def log_pictures(
        self, step: int, texts: Sequence[str], pictures: Sequence[Image.Image], number: int
    ) -> None:
        def row(wandb: Any) -> dict[str, Any]:
            pairs = zip(texts, pictures, strict=True)
            images = [wandb.Image(image, caption=text, file_type="jpg") for text, image in pairs]
            return {"step": step, "attention/overlays": images}

        self._send(row, number)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self._send(lambda wandb: {name: wandb.Table(columns=list(columns), data=list(rows))}, None)

    def commit(self) -> None:
        """The rows so far will not be made again."""
        with self._guarded():
            while self._run is not None and self._waiting:
                number, row = self._waiting.pop(0)
                self._run.log(row, step=number if self._offline else None, commit=True)

    def close(self, failed: bool = False) -> None:
        if not failed:
            self.commit()
        if (run := self._run) is not None and not self._borrowed:
            with self._guarded():
                folder = Path(run.dir).parent
                try:
                    run.finish(exit_code=int(failed))
                except TimeoutError:
                    log.warning(
                        "W&B's upload took too long. To end it: wandb sync %s", quoted(folder)
                    )
                if self._offline:
                    # wandb adds a number to the name of a folder made in the same second.
                    folders = sorted(folder.parent.glob(f"offline-run-*-{run.id}*")) or [folder]
                    command = " ".join(map(quoted, folders))
                    log.info("W&B logged offline. To upload: wandb sync %s", command)
        self._run = None

    def _send(self, row: Callable[[Any], dict[str, Any]], number: int | None) -> None:
        if self._run is not None:
            with self._guarded():
                import wandb

                self._waiting.append((number, row(wandb)))
        if not self._offline:
            self.commit()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(
                "W&B failed (%s). The run goes on; metrics.jsonl has every row.",
                str(error) or repr(error),
            )
            self._run = None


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
        self.wandb = WandbRun(
            settings.wandb,
            run.folder,
            id=progress.wandb_id,
            name=os.environ.get("WANDB_NAME", shortened(run.folder.absolute().name, LONGEST_NAME)),
            job_type=settings.attention,
            config=asdict(settings),
        )
        public = all(map(is_built_in, (settings.data, *settings.more_data)))
        self._shows = self.wandb.active and (public or settings.wandb_images)
        if self._shows:
            log.info("W&B gets the curves, and overlays of a few validation photographs.")
        elif self.wandb.active:
            log.info("W&B gets the curves, and no photographs. --wandb-images adds overlays.")

    def log(self, row: Mapping[str, Any]) -> None:
        if distributed.is_main():
            with files.naming_failures(self._file), self._file.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")
                self._progress.metrics_bytes = file.tell()
        grouped = {wandb_key(key): value for key, value in row.items()}
        self.wandb.log(grouped, 2 * self._rows)  # the odd numbers are for pictures
        self._rows += 1

    def show(self, step: int, captions: Sequence[Caption]) -> None:
        """Overlays that go with the last row."""
        if self._shows:
            pictures = overlays.same_size([caption.overlay() for caption in captions])
            texts = [caption.text for caption in captions]
            self.wandb.log_pictures(step, texts, pictures, 2 * self._rows - 1)

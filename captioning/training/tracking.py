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
from captioning.data.screening import Photo
from captioning.data.sources import is_built_in
from captioning.inference.caption import Caption
from captioning.runs.folder import Run
from captioning.runs.naming import shortened
from captioning.system import distributed, files
from captioning.system.console import log, quoted
from captioning.system.errors import one_line
from captioning.training.checkpoints import Progress
from captioning.viz import overlays

INIT_SECONDS, FINISH_SECONDS = 30, 120
PICTURES, TABLE_ROWS = 4, 32  # the validation overlays and captions that W&B gets each epoch
LONGEST_NAME = 39  # of a run, so that W&B's sidebar shows it whole
OF_ATTENTION = ("entropy", "gate", "penalty", "soft_share", "val_cells_read", "val_one_cell")


def wandb_key(key: str) -> str:
    """Prefixes a key of metrics.jsonl with the section of W&B's page in which it belongs."""
    if key in ("step", "epoch"):
        return key
    if key in OF_ATTENTION:
        return f"attention/{key}"
    return key.replace("_", "/", 1) if key.startswith(("val_", "test_")) else f"train/{key}"


def sweep_run_id() -> str | None:
    """The id that a sweep's agent has given this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def choose_mode(asked: str) -> str:
    """Returns online, offline or off, by wandb's settings. It asks neither user nor server."""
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


def _init(offline: bool, folder: Path, identity: dict[str, Any]) -> Any:
    import wandb
    from wandb.sdk import wandb_setup

    return wandb.init(
        # This argument overrules wandb's variables and settings files, so they are asked first.
        project=wandb_setup.singleton().settings.project or "show-attend-tell",
        dir=folder,
        mode="offline" if offline else "online",
        resume=None if offline else "allow",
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


class WandbRun:
    """A W&B run that never raises. If W&B fails, it warns once and logs nothing more.

    Offline, each start of a run writes its own folder, and `wandb sync` joins them. So that no row
    is in two folders, rows are buffered until `commit`, and are numbered by the caller.
    """

    def __init__(self, mode: str, folder: Path, **identity: Any) -> None:
        self._run: Any = None
        self._borrowed, self._offline = False, False
        self._waiting: list[tuple[int | None, dict[str, Any]]] = []
        with self._guarded():
            mode = choose_mode(mode) if distributed.is_main() else "off"
            if mode != "off":
                self._open(mode, folder, identity)

    def _open(self, mode: str, folder: Path, identity: dict[str, Any]) -> None:
        import wandb
        from wandb.sdk import wandb_setup

        if wandb.run and wandb.run.id == sweep_run_id():  # the agent's run, which its caller ends
            self._run, self._borrowed = wandb.run, True
            return
        if not identity.get("id") or (wandb.run and wandb.run.id == identity["id"]):
            identity["id"] = uuid.uuid4().hex[:12]
        self._offline = mode == "offline"
        try:
            self._run = _init(self._offline, folder, identity)
        except wandb.Error as error:
            if self._offline:
                raise
            log.warning(
                "W&B cannot be reached (%s), so this run is logged offline.", one_line(error)
            )
            # wandb's service still holds the id of the run that failed to start.
            wandb_setup.singleton().ensure_service().inform_finish(identity["id"])
            self._offline = True
            self._run = _init(self._offline, folder, identity)
        # W&B drops a row whose own step goes back, as it may on resuming, so we plot by ours.
        self._run.define_metric("*", step_metric="step")
        if not self._offline:
            log.info("W&B: %s", self._run.url)

    @property
    def active(self) -> bool:
        return self._run is not None

    def log(self, row: Mapping[str, Any], number: int) -> None:
        self._send(lambda wandb: dict(row), number)

    def log_examples(
        self,
        step: int,
        pictures: Sequence[Image.Image],
        table: Sequence[Sequence[str]],
        number: int,
    ) -> None:
        """`table` has rows of image, caption and references. Its first rows go with `pictures`."""

        def row(wandb: Any) -> dict[str, Any]:
            pairs = zip(pictures, table, strict=False)
            images = [wandb.Image(image, caption=own[1], file_type="jpg") for image, own in pairs]
            captions = wandb.Table(columns=["image", "caption", "references"], data=list(table))
            return {"step": step, "attention/overlays": images, "val/captions": captions}

        self._send(row, number)

    def summarise(self, values: Mapping[str, Any]) -> None:
        """Sets values in the run's summary, which otherwise holds the last that were logged."""
        if self._run is not None:
            with self._guarded():
                self._run.summary.update(dict(values))

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self._send(lambda wandb: {name: wandb.Table(columns=list(columns), data=list(rows))}, None)

    def commit(self) -> None:
        """Sends the buffered rows. Call it after a checkpoint, so that a resume repeats no row."""
        with self._guarded():
            while self._run is not None and self._waiting:
                number, row = self._waiting.pop(0)
                self._run.log(row, step=number if self._offline else None, commit=True)

    def close(self, failed: bool = False) -> None:
        if not failed:
            self.commit()
        run = self._run
        if run is not None and not self._borrowed:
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
    """Writes each row of a run's log to metrics.jsonl and to W&B, on rank 0."""

    def __init__(self, run: Run, settings: Settings, progress: Progress, arm: str) -> None:
        self._run, self._progress, self._rows = run, progress, 0
        if distributed.is_main():
            self._drop_rows_after_checkpoint(just_extended=progress.step in settings.extended_at)
        progress.wandb_id = (
            os.environ.get("WANDB_RUN_ID") or progress.wandb_id or uuid.uuid4().hex[:12]
        )
        self.wandb = WandbRun(
            settings.wandb,
            run.folder,
            id=progress.wandb_id,
            name=os.environ.get("WANDB_NAME", shortened(run.folder.absolute().name, LONGEST_NAME)),
            job_type=settings.attention,
            config=asdict(settings) | {"arm": arm},
        )
        public = all(map(is_built_in, (settings.data, *settings.more_data)))
        self._shows = self.wandb.active and (public or settings.wandb_images)
        if self._shows:
            log.info("W&B gets the curves, and a few validation photographs and captions.")
        elif self.wandb.active:
            log.info(
                "W&B gets the curves, and no photographs or captions. --wandb-images adds some."
            )

    def _drop_rows_after_checkpoint(self, just_extended: bool) -> None:
        """Those rows are about to be logged again, except the test that ended a shorter run."""
        with self._run.metrics_file.open("a+b") as file:
            file.seek(min(self._progress.metrics_bytes, file.tell()))
            end, following = file.tell(), file.readline()
            if just_extended and b'"test_' in following:
                end += len(following)
            file.truncate(end)
            self._progress.metrics_bytes = end
        self._rows = self._run.metrics_file.read_bytes().count(b"\n")

    def log(self, row: Mapping[str, Any]) -> None:
        if distributed.is_main():
            path = self._run.metrics_file
            with files.naming_failures(path), path.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")
                self._progress.metrics_bytes = file.tell()
        grouped = {wandb_key(key): value for key, value in row.items()}
        self.wandb.log(grouped, 2 * self._rows)  # the odd numbers are for `show`
        self._rows += 1

    def show(self, step: int, photos: Sequence[Photo], captions: Sequence[Caption]) -> None:
        """Sends a few validation overlays and captions, if the data may leave the machine."""
        if self._shows:
            pictures = overlays.same_size([caption.overlay() for caption in captions[:PICTURES]])
            table = [
                [photo.path.name, caption.text, "\n".join(photo.example.captions)]
                for photo, caption in zip(photos[:TABLE_ROWS], captions, strict=False)
            ]
            self.wandb.log_examples(step, pictures, table, 2 * self._rows - 1)

    def close(self) -> None:
        """Ends the W&B run. Its summary, by which a sweep ranks it, is of the best epoch."""
        finished = self.wandb.active and self._run.finished
        if finished:
            self.wandb.commit()
            best = self._progress.best_epoch
            for row in self._run.metrics():
                if "val_cider" in row and row["epoch"] == best:
                    kept = {wandb_key(k): x for k, x in row.items() if k.startswith("val_")}
                    self.wandb.summarise(kept | {"best_epoch": best})
        self.wandb.close(failed=not finished)

"""A whole run: data, features, training, test scores and overlays."""

import hashlib
import json
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from captioning import __version__, distributed, files
from captioning.captioner import Captioner, build_encoder, load, short_hash
from captioning.config import Config, WandbMode, flag, known
from captioning.console import log
from captioning.data.batches import Batches
from captioning.data.dataset import Dataset
from captioning.data.features import FeatureCache
from captioning.data.screening import Photo, usable_photos
from captioning.data.sources import is_built_in, load_dataset
from captioning.data.text import Vocabulary
from captioning.errors import CaptioningError
from captioning.evaluation.metrics import METRICS
from captioning.model.encoder import Encoder
from captioning.run import Run, read_tensors, write_record
from captioning.training import naming, tracking, transfer
from captioning.training.assessment import assess
from captioning.training.loop import Trainer
from captioning.viz import overlays

SPLITS = ("train", "val", "test")
OVERLAYS = 8  # the first test images, so that all runs on one data set draw the same ones


def train(config: Config) -> dict[str, Any]:
    """Train, test and draw. Returns the run's summary, with its folder under "run".

    An unfinished run with these settings is continued, and a finished one is left as it is.
    """
    config = _with_absolute_paths(config)
    folder = Path(config.out).expanduser() if config.out else naming.default_folder(config)
    if not config.out and (sweep_id := tracking.sweep_run_id()):
        folder = folder.with_name(f"{folder.name}-{sweep_id}")
    device = distributed.choose_device(config.device)
    with distributed.process_group(device):
        return _train(Run(folder), config, device)


def resume(
    run: str | Path,
    *,
    device: str | None = None,
    cache: str | None = None,
    wandb: WandbMode | None = None,
) -> dict[str, Any]:
    """Continue a run with the settings that it was started with."""
    found = Run.open(run)
    if found.finished:
        return _already_finished(found)
    changes: dict[str, Any] = {"device": device, "cache": cache, "wandb": wandb, "out": str(run)}
    return train(replace(found.config(), **{k: v for k, v in changes.items() if v is not None}))


def _train(run: Run, config: Config, device: torch.device) -> dict[str, Any]:
    if not run.config_file.exists() and (run.folder.is_file() or any(run.folder.glob("[!.]*"))):
        raise CaptioningError(f"{run.folder} is in use, and is not a run. Give another --out.")
    parent = None
    if config.init:
        parent = load(config.init, device=config.device, encoder_weights=config.encoder_weights)
        config = transfer.with_architecture_of(parent, config)
    dataset = load_dataset(config, config.train_images)
    examples = dataset.split("train")
    config = config.resolved(max(len(examples), 1), sum(len(e.captions) for e in examples))
    _refuse_other_settings(run, config)

    encoder = parent.encoder if parent else build_encoder(config, device)
    cache = FeatureCache(files.cache_folder(config.cache), encoder)
    photos = usable_photos(dataset, SPLITS, cache)
    splits = {name: [photo for photo in photos if photo.example.split == name] for name in SPLITS}
    if empty := [name for name in SPLITS if not splits[name]]:
        raise CaptioningError(
            f"{dataset.origin} has no usable {empty[0]} images. Training needs at least one "
            "captioned image in each split; `captioning data` shows what was read."
        )
    model, batches = _model_and_batches(config, encoder, cache, splits["train"], parent)

    with ExitStack() as stack:
        if distributed.is_main():
            stack.enter_context(run.locked())
            _start_or_check(run, config, _provenance(photos, encoder))
        if distributed.from_main(run.finished):
            return distributed.from_main(_already_finished(run) if distributed.is_main() else {})
        _introduce(model, splits)
        try:
            cache.fill({photo.key: photo.path for photo in photos})
            trainer = Trainer(run, model, batches, cache, splits["val"])
            stack.push(lambda kind, *_: trainer.tracker.mirror.close(failed=kind is not None))
            trainer.fit()
            return _finish(trainer, dataset, splits)
        except KeyboardInterrupt:
            log.info("Stopped. To go on: captioning resume %s", shlex.quote(str(run.folder)))
            raise


def _model_and_batches(
    config: Config,
    encoder: Encoder,
    cache: FeatureCache,
    photos: Sequence[Photo],
    parent: Captioner | None,
) -> tuple[Captioner, Batches]:
    captions = (caption for photo in photos for caption in photo.example.captions)
    vocabulary = Vocabulary.build(captions, known(config.min_count), config.max_vocabulary)
    if parent:
        vocabulary = Vocabulary([*parent.vocabulary.words, *vocabulary.words])
    batches = Batches(photos, cache, vocabulary, config, encoder.device)
    torch.manual_seed(config.seed)
    model = Captioner(config, vocabulary, encoder, (short_hash(photo.key) for photo in photos))
    # Otherwise the first epoch goes on learning which words are common.
    model.decoder.output.bias.data.copy_(batches.log_frequencies(len(vocabulary)))
    if parent:
        transfer.inherit(model, parent)
    return model, batches


def _finish(trainer: Trainer, dataset: Dataset, splits: dict[str, list[Photo]]) -> dict[str, Any]:
    """Score the best model on the test split, once, and draw its attention."""
    run, model, config, state = trainer.run, trainer.model, trainer.config, trainer.state
    best = read_tensors(run.model_file, "model")[0] if distributed.is_main() else {}
    model.take_weights(distributed.from_main(best))
    stem = run.evaluations / "test"
    scores, captions = assess(
        model, dataset, splits["test"], trainer.cache, stem, "test", config.beam, config.readout
    )
    summary = {
        "train_images": len(splits["train"]),
        "train_captions": sum(len(photo.example.captions) for photo in splits["train"]),
        "words": len(model.vocabulary),
        "parameters": sum(parameter.numel() for parameter in model.decoder.parameters()),
        "epochs": state.epoch,
        "best_epoch": state.best_epoch,
        "val_cider": state.best_cider,
        "seconds": round(state.seconds, 2),
        "test": scores,
    }
    trainer.tracker.log(
        {"step": state.step} | {f"test_{k}": scores[k] for k in METRICS if k in scores}
    )
    if distributed.is_main():
        for number, caption in enumerate(captions[:OVERLAYS]):
            name = f"{number + 1}-{splits['test'][number].path.stem[:100]}"
            overlays.save(run.overlays / f"{name}.png", caption.overlay())
            if number == 0:
                caption.save_gif(run.overlays / f"{name}.gif")
        write_record(run.summary_file, summary)
    return {"run": str(run.folder), **summary}


def _already_finished(run: Run) -> dict[str, Any]:
    log.info("%s is already finished, and is left as it is.", run.folder)
    summary = run.summary()
    del summary["format_version"]
    return {"run": str(run.folder), **summary}


def _refuse_other_settings(run: Run, config: Config) -> None:
    if run.config_file.exists() and (changes := config.differences(run.config())):
        lines = [f"  {flag(name)}: {old} there, {new} now" for name, (new, old) in changes.items()]
        raise CaptioningError(
            f"{run.folder} holds a run with other settings, and nothing was changed:\n"
            + "\n".join(lines)
            + "\nGive another --out, or continue that run with `captioning resume`."
        )


def _start_or_check(run: Run, config: Config, provenance: dict[str, Any]) -> None:
    if not run.config_file.exists():
        run.create(config, provenance)
    _refuse_other_settings(run, config)  # another process may have come first
    for key, what in (("data", "photographs or captions"), ("encoder", "encoder's weights")):
        if run.provenance()[key] != provenance[key]:
            raise CaptioningError(
                f"The {what} have changed since {run.folder} was started, and nothing was "
                "overwritten. Restore them, or give another --out."
            )


def _introduce(model: Captioner, splits: dict[str, list[Photo]]) -> None:
    config = model.config
    log.info(
        "Attention: %s. Images: %s. %s words, %s, on %s.",
        config.attention,
        ", ".join(f"{len(photos):,} {name}" for name, photos in splits.items()),
        f"{len(model.vocabulary):,}",
        f"{config.encoder} {'x'.join(map(str, model.encoder.shape))}",
        model.encoder.device,
    )
    if config.data == "scenes":
        log.info("scenes is toy data. For photographs: --data coco-1k, or DATA=coco-1k under make.")


def _with_absolute_paths(config: Config) -> Config:
    """So that a run can be resumed and evaluated from any folder."""
    names = ["images", "init", "encoder_weights", "cache"] + ["data"] * (
        not is_built_in(config.data)
    )
    paths = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    absolute: dict[str, Any] = {k: os.path.abspath(os.path.expanduser(v)) for k, v in paths.items()}
    return replace(config, **absolute)


def _provenance(photos: Sequence[Photo], encoder: Encoder) -> dict[str, Any]:
    digest = hashlib.sha256()
    for example, _, key in photos:
        digest.update(json.dumps([example.id, example.split, example.captions, key]).encode())
    return {
        "data": digest.hexdigest()[:16],
        "encoder": encoder.identity,
        "commit": _commit(),
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "captioning": __version__,
        },
        "device": str(encoder.device),
        "threads": torch.get_num_threads(),
        "processes": distributed.size(),
    }


def _commit() -> str | None:
    """Of this package's own checkout, if it runs from one."""
    git = ["git", "--git-dir", str(Path(__file__).parents[2] / ".git"), "rev-parse", "HEAD"]
    try:
        return subprocess.run(git, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None

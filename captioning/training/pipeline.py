"""A whole run, in three stages: prepare, train, and evaluate the best model on the test split."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioning.config.options import Config
from captioning.config.settings import OPERATIONAL, EncoderSettings, Settings, Source, WandbMode
from captioning.data.dataset import Dataset
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.encoders.cache import FeatureCache
from captioning.runs.folder import Run
from captioning.system import devices, distributed, files, plugin_sources, plugins
from captioning.system.console import log, quoted, reporting
from captioning.system.errors import CaptioningError
from captioning.training import checks, continuing, fine_tuning, planning, preparation, tracking
from captioning.training.final_evaluation import evaluate_best
from captioning.training.loop import Trainer
from captioning.training.preparation import Setup
from captioning.training.repeating import original_threads


@reporting()
def train(config: Config) -> dict[str, Any]:
    """Trains a model, scores it on the test split and draws its attention.

    Returns the run's summary, with its folder under "run". If the folder holds a run with these
    settings, an unfinished one is continued, and a finished one is left as it is.
    """
    plugin_sources.forget_edited()
    config = planning.normalised(config)
    run, arm = _run_for(config), planning.arm_of(config)
    config = distributed.from_main(continuing.as_begun(config.replace(out=run.folder), run))
    with original_threads(config), preparation.reading(planning.resolve(config)) as dataset:
        start = config.init and fine_tuning.starting_model(run, config.init)
        settings = preparation.choose_settings(config, dataset, start)
        begun = distributed.from_main(run.settings() if run.config_file.exists() else None)
        if begun:
            continuing.refuse_other_settings(run, begun, settings)
            settings = replace(begun, **{name: getattr(settings, name) for name in OPERATIONAL})
        else:
            checks.check_plugins(settings)
        return _run_stages(run, _set_up(run, settings, dataset, config.trust), arm)


@reporting()
def resume(
    run: str | Path,
    *,
    epochs: int | None = None,
    data: str | Path | None = None,
    more_data: Sequence[str | Path] = (),
    images: str | Path | None = None,
    device: str | None = None,
    cache: str | Path | None = None,
    wandb: WandbMode | None = None,
    trust: bool = False,
    accept_edits: bool = False,
) -> dict[str, Any]:
    """Continues a run with the settings that it was started with, and returns its summary.

    `epochs` is a new total, with which even a finished run trains on. `data`, `more_data` and
    `images` say where the same data is now. `trust` allows importing the run's plug-ins, and
    `accept_edits` allows going on with them although their code has changed.
    """
    plugin_sources.forget_edited()
    found = Run.open(run)
    settings = found.settings()
    changes = continuing.new_length(found, epochs)
    if found.finished and not (changes or data or more_data or images):
        return _already_finished(found)
    plugins.require_trust(run, settings.training_parts, trust)
    changes |= continuing.new_places(settings, data, more_data, images)
    for_now: dict[str, Any] = {"device": device, "cache": cache, "wandb": wandb, "out": run}
    settings = replace(settings, **changes | {k: x for k, x in for_now.items() if x})
    with preparation.reading(settings) as dataset:
        setup = _set_up(found, settings, dataset, trust)
        return _run_stages(found, setup, found.provenance()["arm"], changes, accept_edits)


def _run_stages(
    run: Run,
    setup: Setup,
    arm: str,
    changes: Mapping[str, Any] | None = None,
    accept_edits: bool = False,
) -> dict[str, Any]:
    """Takes the run's folder, and does whatever is left of the run."""
    with continuing.opened(run, setup, arm, changes or {}, accept_edits):
        if distributed.from_main(run.finished):
            return distributed.from_main(_already_finished(run) if distributed.is_main() else {})
        try:
            setup.encode()
            with closing(Trainer(setup, run, arm)) as trainer:
                trainer.fit()
                return evaluate_best(setup, run, trainer.state, trainer.tracker.log)
        except KeyboardInterrupt:
            log.info("Stopped. To go on: %s", continuing.resume_command(run, setup.settings))
            raise


def _run_for(config: Config) -> Run:
    """The folder of --out, or else the default one. It may not hold other people's files."""
    folder = config.out
    if not folder:
        default, sweep_id = planning.default_folder(config), tracking.sweep_run_id()
        folder = f"{default}-{sweep_id}" if sweep_id else default
    run = Run(Path(folder))
    if not run.config_file.exists() and (run.folder.is_file() or any(run.folder.glob("[!.]*"))):
        raise CaptioningError(f"{run.folder} is in use, and is not a run. Give another --out.")
    return run


def _set_up(run: Run, settings: Settings, dataset: Dataset, trust: bool) -> Setup:
    """As `prepare` does, but a run that has begun keeps its vocabulary and its starting model."""
    photos = preparation.screen(dataset, settings)
    captions = preparation.training_captions(photos)
    words = distributed.from_main(run.words(captions) if distributed.is_main() else [])
    start = fine_tuning.starting_model(run, settings.init, words) if settings.init else None
    setup = Setup(settings, dataset, photos, start, words, trust)
    if settings.init and not start:
        fine_tuning.inherit_from_run(setup.model, run)
    return setup


def _already_finished(run: Run) -> dict[str, Any]:
    summary = run.summary()
    del summary["format_version"]
    log.info(
        "%s is already finished, and is left as it is. To train it further: captioning resume %s "
        "--epochs N, with N above %d.",
        *(run.folder, quoted(run.folder), summary["epochs"]),
    )
    continuing.warn_of_mixed_code(run)
    return {"run": str(run.folder), **summary}


def encode(configs: Iterable[Config]) -> None:
    """Fills the cache with the features that these runs will read. Each has its folder as `out`."""
    needs = (*vars(Source()), *vars(EncoderSettings()), "precision", "train_images")
    done = set()
    for config in configs:
        run = Run(Path(config.out))
        settings = planning.resolve(continuing.as_begun(config, run))
        device = devices.choose_device(settings.device)
        settings = replace(settings, precision=devices.choose_precision(settings.precision, device))
        key = tuple(getattr(settings, name) for name in needs)
        if key not in done:
            done.add(key)
            start = fine_tuning.starting_model(run, settings.init) if settings.init else None
            begun = run.config_file.exists()
            encoder = preparation.parent_and_encoder(settings, start, config.trust, begun)[1]
            dataset = load_dataset(settings, settings.train_images)
            photos = usable_photos(dataset, preparation.SPLITS, settings)
            cache = FeatureCache(files.cache_folder(settings.cache), encoder)
            cache.fill({photo.key: photo.path for photo in photos})

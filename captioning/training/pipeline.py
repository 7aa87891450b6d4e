"""A whole run: data, features, training, test scores and overlays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from captioning.config.options import Config
from captioning.config.settings import (
    DEFAULTS,
    OPERATIONAL,
    EncoderSettings,
    PrecisionName,
    Settings,
    Source,
    WandbMode,
    flag,
)
from captioning.data import tokenizers
from captioning.data.dataset import Dataset
from captioning.data.screening import Photo, usable_photos
from captioning.data.sources import load_dataset, report_reading
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.cache import FeatureCache
from captioning.encoders.encoder import Encoder, build_encoder
from captioning.inference import novelty
from captioning.inference.captioner import Captioner, load
from captioning.runs.folder import Run, provenance
from captioning.runs.models import model_file, read_model
from captioning.system import devices, distributed, files, plugins
from captioning.system.console import log, quoted, reporting, waiting
from captioning.system.errors import CaptioningError, needing_memory
from captioning.training import fine_tuning, planning, tracking
from captioning.training.batches import Batches
from captioning.training.checks import check_plugins
from captioning.training.final_evaluation import finish
from captioning.training.loop import Trainer
from captioning.training.recipe import DataStats
from captioning.training.resume import new_places, refuse_other_inputs, refuse_other_settings

SPLITS = ("train", "val", "test")
SAMPLE = 1500  # training images, from which a model learns what is familiar
MEMORY_HUNGRY = ("samples", "hidden_size", "embedding_size", "attention_size", "image_size", "beam")


@reporting()
def train(config: Config) -> dict[str, Any]:
    """Train, test and draw. Returns the run's summary, with its folder under "run".

    An unfinished run with these settings is continued, and a finished one is left as it is.
    """
    if not (config := planning.normalised(config)).out:
        folder, sweep_id = planning.default_folder(config), tracking.sweep_run_id()
        config = config.replace(out=f"{folder}-{sweep_id}" if sweep_id else folder)
    run, settings = Run(Path(config.out)), planning.resolve(config)
    if not run.config_file.exists() and (run.folder.is_file() or any(run.folder.glob("[!.]*"))):
        raise CaptioningError(f"{run.folder} is in use, and is not a run. Give another --out.")
    with _started(settings) as dataset:
        data = _statistics(run, config, settings, dataset)
        settings = _settings_of(run, config, data)
        fine_tuning.advise(settings, data, len(dataset.split("test")))
        arm = planning.arm_of(config)
        return _train(run, settings, dataset, config.trust, arm, moved={})


@reporting()
def resume(
    run: str | Path,
    *,
    data: str | Path | None = None,
    more_data: Sequence[str | Path] = (),
    images: str | Path | None = None,
    device: str | None = None,
    cache: str | Path | None = None,
    wandb: WandbMode | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Continue a run with the settings that it was started with. `trust` allows its plug-ins.

    `data`, `more_data` and `images` say where the same data is now, and the run remembers that.
    """
    found = Run.open(run)
    if found.finished and not (data or more_data or images):
        return _already_finished(found)
    settings = found.settings()
    plugins.require_trust(run, [*settings.parts, settings.estimator], trust)
    moved = new_places(settings, data, more_data, images)
    changes: dict[str, Any] = {"device": device, "cache": cache, "wandb": wandb, "out": run}
    settings = replace(settings, **moved | {k: v for k, v in changes.items() if v})
    with _started(settings) as dataset:
        return _train(found, settings, dataset, trust, found.provenance()["arm"], moved)


def encode(configs: Iterable[Config]) -> None:
    """Fill the cache with all that these runs will read. Each names its folder as `out`."""
    done = set()
    for config in configs:
        run = Run(Path(config.out))
        settings = replace(planning.resolve(config), precision=_precision(run, config))
        needs = (*vars(Source()), *vars(EncoderSettings()), "precision", "train_images")
        if (key := tuple(getattr(settings, name) for name in needs)) not in done:
            done.add(key)
            encoder = _parent_and_encoder(run, settings, [], config.trust)[1]
            photos = usable_photos(load_dataset(settings, settings.train_images), SPLITS, settings)
            cache = FeatureCache(files.cache_folder(settings.cache), encoder)
            cache.fill({photo.key: photo.path for photo in photos})


@contextmanager
def _started(settings: Settings) -> Iterator[Dataset]:
    """Joins the other ranks, and reads the data. If memory runs out, it says what to lower."""
    raised = [name for name in MEMORY_HUNGRY if getattr(settings, name) > max(DEFAULTS[name], 16)]
    lower = [f"{flag(name)} {getattr(settings, name)}" for name in (*raised, "batch_size")]
    remedy = f"Lower {' or '.join(lower)}, or close other programs."
    with distributed.process_group(devices.choose_device(settings.device)), needing_memory(remedy):
        with waiting(f"Reading {settings.data}"):
            dataset = load_dataset(settings, settings.train_images)
        report_reading(settings, dataset)
        yield dataset


def _statistics(run: Run, config: Config, source: Source, dataset: Dataset) -> DataStats:
    start = config.init and fine_tuning.starting_model(run, config.init)
    known = read_model(start)[2]["words"] if start else []
    whole = load_dataset(source) if config.recipe_images else dataset
    return DataStats.of(whole, config.recipe_images, source.data == "scenes", known)


def _precision(run: Run, config: Config) -> PrecisionName:
    """Unless one is asked for, a run that has begun keeps its own."""
    if config.precision in (None, "auto") and run.config_file.exists():
        return run.settings().precision
    device = devices.choose_device(config.device or DEFAULTS["device"])
    return devices.choose_precision(config.precision or DEFAULTS["precision"], device)


def _settings_of(run: Run, config: Config, data: DataStats) -> Settings:
    """A run that has begun must have been given the same ones."""
    precision = distributed.from_main(_precision(run, config))
    settings = replace(planning.resolve(config, data), precision=precision)
    if begun := distributed.from_main(run.settings() if run.config_file.exists() else None):
        refuse_other_settings(run, begun, settings)
        return replace(begun, **{name: getattr(settings, name) for name in OPERATIONAL})
    check_plugins(settings)
    chosen = planning.chosen_from_data(config, data).items()
    log.info("Chosen from the data: %s.", ", ".join(f"{flag(k)} {value}" for k, value in chosen))
    return settings


def _train(
    run: Run, settings: Settings, dataset: Dataset, trust: bool, arm: str, moved: Mapping[str, Any]
) -> dict[str, Any]:
    """`moved` has the settings that say where a begun run's data is now."""
    tokenizers.announce(dataset.captions(), settings.tokenizer)
    photos = usable_photos(dataset, SPLITS, settings)
    splits = {name: [photo for photo in photos if photo.example.split == name] for name in SPLITS}
    captions = [caption for photo in splits["train"] for caption in photo.example.captions]
    words = distributed.from_main(run.words(captions) if distributed.is_main() else [])
    with waiting(f"Loading {settings.encoder}"):
        parent, encoder = _parent_and_encoder(run, settings, words, trust)
    if parent and not settings.keep_copies:  # it would win the choice of epoch unfairly
        learnt = zip(splits["val"], parent.has_learnt(splits["val"]), strict=True)
        splits["val"] = [photo for photo, known in learnt if not known]
    if empty := [name for name in SPLITS if not splits[name]]:
        raise CaptioningError(
            f"{dataset.origin} has no usable {empty[0]} images. Training needs at least one "
            "captioned image in each split, which is no copy of another split's and which the "
            "model of --init has not learnt. `captioning data` shows what was read, and "
            "--keep-copies allows copies."
        )
    if not words:
        limits = settings.min_count, settings.max_vocabulary
        own = Vocabulary.build(captions, *limits, settings.tokenizer).words
        words = [*parent.vocabulary.words, *own] if parent else own
    model = Captioner(settings, Vocabulary(words, settings.tokenizer), encoder)
    cache = FeatureCache(files.cache_folder(settings.cache), encoder)
    batches = Batches(splits["train"], cache, model.vocabulary, settings, encoder.device)
    _initialise(model, run, splits["train"], batches, parent)

    with ExitStack() as stack:
        if distributed.is_main():
            stack.enter_context(run.locked())
            records = ([e.id, e.split, e.captions, key] for e, _, key, *_ in photos)
            origins = provenance(records, encoder.identity, encoder.device) | {"arm": arm}
            _create_or_check(run, settings, origins, moved)
        if distributed.from_main(run.finished):
            return distributed.from_main(_already_finished(run) if distributed.is_main() else {})
        _introduce(model, splits)
        try:
            cache.fill({photo.key: photo.path for photo in photos})
            _fit_novelty_detector(model, cache, splits["train"])
            trainer = Trainer(run, model, batches, cache, splits)
            stack.push(lambda kind, *_: trainer.tracker.wandb.close(failed=kind is not None))
            begun = distributed.from_main(run.checkpoint_file.exists())
            if parent and not (begun or settings.reward):
                with fine_tuning.without_new_words(model, parent):
                    trainer.validate()  # the starting model is epoch 0, the one to beat
            trainer.fit()
            return finish(trainer, dataset, splits, parent)
        except KeyboardInterrupt:
            plugged_in = any(map(plugins.is_plugin, [*settings.parts, settings.estimator]))
            command = f"captioning resume {quoted(run.folder)}{' --trust' if plugged_in else ''}"
            log.info("Stopped. To go on: %s", command)
            raise


def _create_or_check(
    run: Run, settings: Settings, origins: dict[str, Any], moved: Mapping[str, Any]
) -> None:
    """Under the run's lock, as another process may have come first."""
    if not run.config_file.exists():
        run.create(settings, origins)
    refuse_other_settings(run, replace(run.settings(), **moved), settings)
    refuse_other_inputs(run, origins)
    if moved:
        run.amend(moved)
    if settings.init and not (run.start_file.exists() or run.checkpoint_file.exists()):
        files.write_bytes(run.start_file, model_file(settings.init).read_bytes())


def _parent_and_encoder(
    run: Run, settings: Settings, words: Sequence[str], trust: bool
) -> tuple[Captioner | None, Encoder]:
    if settings.init and (start := fine_tuning.starting_model(run, settings.init, words)):
        parent = load(
            start,
            device=settings.device,
            encoder_weights=settings.encoder_weights,
            precision=settings.precision,
            trust=trust,
        )
        return parent, parent.encoder
    device = devices.choose_device(settings.device)
    encoder = build_encoder(settings, device, devices.choose_precision(settings.precision, device))
    if encoder.spare_weights and not run.config_file.exists():
        raise CaptioningError(
            f"{settings.encoder_weights} is of a larger network than {settings.encoder}, which has "
            f"no place for its {encoder.spare_weights[0]}. Give --encoder that network's name, as "
            "timm has it."
        )
    return None, encoder


def _initialise(
    model: Captioner, run: Run, photos: Sequence[Photo], batches: Batches, parent: Captioner | None
) -> None:
    """Gives a new model what it knows of its data, and what it takes from a starting model."""
    model.remember(photos)
    usual = tokenizers.usual_spellings(x for photo in photos for x in photo.example.captions)
    model.spellings = {word: usual[word] for word in model.vocabulary.words if word in usual}
    # Otherwise the first epoch goes on learning which words are common.
    if (bias := fine_tuning.word_bias(model)) is not None:
        bias.copy_(batches.log_frequencies(len(model.vocabulary)))
    if parent:
        fine_tuning.inherit(model, parent)
    elif model.settings.init:
        fine_tuning.inherit_from_run(model, run)


def _fit_novelty_detector(model: Captioner, cache: FeatureCache, photos: Sequence[Photo]) -> None:
    if len(keys := sorted(photo.key for photo in photos)[:SAMPLE]) >= novelty.FEWEST:
        # Filled in place: small results, kept between large freed ones, would split up the heap.
        summaries = torch.empty(len(keys), model.encoder.grid.depth)
        for summary, key in zip(summaries.split(1), keys, strict=True):
            features = torch.from_numpy(cache.read([key]))
            summary.copy_(novelty.mean_cells(features, model.encoder.grid))
        model.novelty_detectors.append(novelty.NoveltyDetector.fit(summaries))


def _already_finished(run: Run) -> dict[str, Any]:
    log.info("%s is already finished, and is left as it is.", run.folder)
    summary = run.summary()
    del summary["format_version"]
    return {"run": str(run.folder), **summary}


def _introduce(model: Captioner, splits: dict[str, list[Photo]]) -> None:
    settings = model.settings
    log.info(
        "Model: %s. Images: %s. %s words, %s, on %s in %s.",
        settings.description,
        ", ".join(f"{len(photos):,} {name}" for name, photos in splits.items()),
        f"{len(model.vocabulary):,}",
        f"{settings.encoder} {'x'.join(map(str, model.encoder.shape))}",
        model.encoder.device,
        settings.precision,
    )
    if settings.data == "scenes":
        log.info("scenes is toy data. For photographs: --data coco-1k, or DATA=coco-1k under make.")

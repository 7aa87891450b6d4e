"""A whole run: data, features, training, test scores and overlays."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from captioning.config.options import Config, Source, WandbMode
from captioning.config.settings import EncoderSettings, Settings
from captioning.data import tokenizers
from captioning.data.screening import Photo, usable_photos
from captioning.data.sources import load_dataset, report_reading
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.cache import FeatureCache
from captioning.encoders.encoder import Encoder, build_encoder
from captioning.inference import novelty
from captioning.inference.captioner import Captioner, load
from captioning.runs import formats
from captioning.runs.folder import Run, provenance
from captioning.system import devices, distributed, files, plugins
from captioning.system.console import log, quoted, reporting, waiting
from captioning.system.errors import CaptioningError, needing_memory
from captioning.training import fine_tuning, planning, tracking
from captioning.training.batches import Batches
from captioning.training.checks import check_plugins
from captioning.training.defaults import Amount, resolve
from captioning.training.final_evaluation import finish
from captioning.training.loop import Trainer
from captioning.training.resume import settled, start_or_check

SPLITS = ("train", "val", "test")
SAMPLE = 1500  # training images, from which a model learns what is familiar


@reporting()
def train(config: Config) -> dict[str, Any]:
    """Train, test and draw. Returns the run's summary, with its folder under "run".

    An unfinished run with these settings is continued, and a finished one is left as it is.
    """
    config = planning.tidied(planning.begun_earlier(config) or config)
    folder = planning.folder_of(config)
    if not config.out and (sweep_id := tracking.sweep_run_id()):
        folder = folder.with_name(f"{folder.name}-{sweep_id}")
    return _launch(Run(folder), config)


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
    found, moved = Run.open(run), bool(data or more_data or images)
    if found.finished and not moved:
        return _already_finished(found)
    settings = found.settings()
    plugins.require_trust(run, [*settings.parts, settings.estimator], trust)
    changes = {"device": device, "cache": cache, "wandb": wandb, "out": run, "trust": trust}
    config = settings.as_config(**{k: v for k, v in changes.items() if v})
    return _launch(found, planning.moved(config, data, more_data, images), moved)


def encode(configs: Iterable[Config]) -> None:
    """Fill the cache with all that these runs will read."""
    done = set()
    for config in configs:
        run, device = Run(planning.folder_of(config)), devices.choose_device(config.device)
        config = fine_tuning.with_parents_architecture(config, run)
        precision = devices.choose_precision("auto", device)
        if run.config_file.exists():
            precision = run.settings().precision
        settings = resolve(config, planning.ANY_AMOUNT, precision)
        needs = (*fields(Source), *fields(EncoderSettings))
        key = (*(getattr(settings, f.name) for f in needs), settings.precision, config.train_images)
        if key not in done:
            done.add(key)
            encoder = _parent_and_encoder(run, settings, device, config.trust)[1]
            cache = FeatureCache(files.cache_folder(settings.cache), encoder)
            photos = usable_photos(load_dataset(config, config.train_images), SPLITS, config)
            cache.fill({photo.key: photo.path for photo in photos})


def _launch(run: Run, config: Config, moved: bool = False) -> dict[str, Any]:
    if not run.config_file.exists() and (run.folder.is_file() or any(run.folder.glob("[!.]*"))):
        raise CaptioningError(f"{run.folder} is in use, and is not a run. Give another --out.")
    device = devices.choose_device(config.device)
    config = fine_tuning.with_parents_architecture(config, run)
    with distributed.process_group(device), needing_memory(planning.what_to_lower(config)):
        if distributed.is_main():
            fine_tuning.follow_replaced_demo(run, config)
        return _train(run, config, device, moved)


def _train(run: Run, config: Config, device: torch.device, moved: bool) -> dict[str, Any]:
    with waiting(f"Reading {config.data}"):
        dataset = load_dataset(config, config.train_images)
    report_reading(config, dataset)
    automatic = distributed.from_main(devices.choose_precision("auto", device))
    amount = Amount.of(dataset, fine_tuning.starting_words(run, config.init))
    settings = settled(run, config, amount, automatic, moved)
    if not run.config_file.exists():
        check_plugins(settings)
    tokenizers.announce(dataset.captions(), settings.tokenizer)
    with waiting(f"Loading {settings.encoder}"):
        parent, encoder = _parent_and_encoder(run, settings, device, config.trust)
    cache = FeatureCache(files.cache_folder(settings.cache), encoder)
    photos = usable_photos(dataset, SPLITS, settings)
    splits = {name: [photo for photo in photos if photo.example.split == name] for name in SPLITS}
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
    model, batches = _model_and_batches(run, settings, encoder, cache, splits["train"], parent)

    with ExitStack() as stack:
        if distributed.is_main():
            stack.enter_context(run.locked())
            records = ([e.id, e.split, e.captions, key] for e, _, key, *_ in photos)
            arm = planning.arm_of(settings, amount, automatic)
            start_or_check(
                run, settings, provenance(records, encoder.identity, device) | {"arm": arm}, moved
            )
            if settings.init:
                fine_tuning.keep_starting_model(run, settings.init)
        if distributed.from_main(run.finished):
            return distributed.from_main(_already_finished(run) if distributed.is_main() else {})
        _introduce(model, splits)
        fine_tuning.advise(settings, amount, len(splits["test"]))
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
            trust = (
                " --trust"
                if any(map(plugins.is_plugin, [*settings.parts, settings.estimator]))
                else ""
            )
            log.info("Stopped. To go on: captioning resume %s%s", quoted(run.folder), trust)
            raise


def _parent_and_encoder(
    run: Run, settings: Settings, device: torch.device, trust: bool
) -> tuple[Captioner | None, Encoder]:
    if settings.init and (start := fine_tuning.starting_model(run, settings.init)):
        parent = load(
            start,
            device=settings.device,
            encoder_weights=settings.encoder_weights,
            precision=settings.precision,
            trust=trust,
        )
        return parent, parent.encoder
    encoder = build_encoder(settings, device, devices.choose_precision(settings.precision, device))
    if encoder.spare_weights:
        fault = (
            f"{settings.encoder_weights} is of a larger network than {settings.encoder}, which has "
            f"no place for its {encoder.spare_weights[0]}."
        )
        if not run.config_file.exists():
            raise CaptioningError(f"{fault} Give --encoder that network's name, as timm has it.")
        log.warning("%s The run goes on as it began.", fault)
    return None, encoder


def _model_and_batches(
    run: Run,
    settings: Settings,
    encoder: Encoder,
    cache: FeatureCache,
    photos: Sequence[Photo],
    parent: Captioner | None,
) -> tuple[Captioner, Batches]:
    captions = [caption for photo in photos for caption in photo.example.captions]
    old = distributed.from_main(run.version) < 6
    split = formats.tokenize_before_version_6 if old else tokenizers.tokenize_with_stops
    vocabulary = Vocabulary.build(
        captions, settings.min_count, settings.max_vocabulary, settings.tokenizer, split
    )
    if settings.init:
        known = fine_tuning.inherited_words(run, parent)
        vocabulary = Vocabulary([*known, *vocabulary.words], settings.tokenizer)
    batches = Batches(photos, cache, vocabulary, settings, encoder.device)
    model = Captioner(settings, vocabulary, encoder)
    model.remember(photos)
    spellings = tokenizers.usual_spellings(captions)
    model.spellings = {word: spellings[word] for word in vocabulary.words if word in spellings}
    # Otherwise the first epoch goes on learning which words are common.
    if (bias := fine_tuning.word_bias(model)) is not None:
        bias.copy_(batches.log_frequencies(len(vocabulary)))
    if parent:
        fine_tuning.inherit(model, parent)
    elif settings.init:
        fine_tuning.inherit_from_run(model, run)
    return model, batches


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
        "Attention: %s, %s decoder. Images: %s. %s words, %s, on %s in %s.",
        settings.attention,
        settings.decoder,
        ", ".join(f"{len(photos):,} {name}" for name, photos in splits.items()),
        f"{len(model.vocabulary):,}",
        f"{settings.encoder} {'x'.join(map(str, model.encoder.shape))}",
        model.encoder.device,
        settings.precision,
    )
    if settings.data == "scenes":
        log.info("scenes is toy data. For photographs: --data coco-1k, or DATA=coco-1k under make.")

"""The first stage of a run: from a `Config` to all that a training loop needs.

It knows nothing of run folders, optimisers or W&B. `captioning.train` runs its own loop on the
`Setup` that is made here, and so can you.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from captioning.config.options import Config
from captioning.config.settings import DEFAULTS, Settings, Split, flag, whole_number
from captioning.data import tokenizers
from captioning.data.dataset import Dataset, ImageId
from captioning.data.screening import Photo, usable_photos
from captioning.data.sources import load_dataset, report_reading
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.cache import FeatureCache
from captioning.encoders.encoder import Encoder, build_encoder
from captioning.encoders.tiles import Box
from captioning.evaluation.decoding import decode
from captioning.evaluation.grounding import Boxes, movement
from captioning.evaluation.metrics import References, summarise
from captioning.evaluation.scoring import prepare_references
from captioning.inference import novelty
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner, load
from captioning.runs.folder import provenance
from captioning.runs.models import read_model
from captioning.system import devices, distributed, files, plugin_sources, plugins
from captioning.system.console import log, reporting, waiting
from captioning.system.errors import CaptioningError, needing_memory
from captioning.training import checks, diagnostics, fine_tuning, planning
from captioning.training.batches import Batch, Batches
from captioning.training.objective import Objective
from captioning.training.recipe import DataStats

SPLITS = ("train", "val", "test")
FAMILIAR_IMAGES = 1500  # the training images from which a model learns which pictures are unusual
MEMORY_HUNGRY = ("samples", "hidden_size", "embedding_size", "attention_size", "image_size", "beam")


class Validation(NamedTuple):
    scores: dict[str, float]
    captions: list[Caption]  # in the order of the validation photographs


class Setup:
    """An untrained model with its data, objective and validation. Get one from `prepare`."""

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        photos: Sequence[Photo],
        start: str | Path | None = None,
        words: Sequence[str] = (),
        trust: bool = False,
    ) -> None:
        """Builds the model, but encodes nothing until `encode` is called.

        `photos` come from `screen`. `start` is the model to fine-tune. `words` is the vocabulary
        of a run that has already begun; otherwise one is built from the training captions.
        """
        self.settings, self.dataset, self.photos = settings, dataset, photos
        self.splits = {name: [x for x in photos if x.example.split == name] for name in SPLITS}
        with waiting(f"Loading {settings.encoder}"):
            self.parent, encoder = parent_and_encoder(settings, start, trust, begun=bool(words))
        self._screen_splits()
        self.model = Captioner(settings, self._vocabulary(words), encoder)
        self.cache = FeatureCache(files.cache_folder(settings.cache), encoder)
        self._batches: dict[str, Batches] = {}
        self.train_batches = self._batches_of("train")
        if self.train_batches.cut:
            limit, count = settings.max_words, self.train_batches.cut
            log.info("Training captions cut at --max-words %d: %d.", limit, count)
        self._initialise_model()
        self.objective = Objective(self.model.decoder, settings).to(encoder.device).train()
        for term in self.objective.terms.values():
            term.read_data(self)

    def batches(self, epoch: int, split: Split = "train") -> Iterator[Batch]:
        """Yields one epoch's batches. Their order depends only on the seed and `epoch`, from 0."""
        if split not in SPLITS:
            raise CaptioningError(f"split cannot be {split!r}. Choose from: {', '.join(SPLITS)}.")
        batches = self._batches_of(split)
        return batches.rest_of_epoch(whole_number("epoch", epoch, 0, 10**9) * batches.per_epoch)

    @property
    def steps_per_epoch(self) -> int:
        return self.train_batches.per_epoch

    def validate(self) -> dict[str, float]:
        """Captions the validation split by beam search. Returns its scores, and its "loss"."""
        return self.validation().scores

    def validation(self) -> Validation:
        """What `validate` returns, with the captions. The model is left in the mode that it had."""
        settings, photos = self.settings, self.splits["val"]
        captions = decode(self.model, photos, self.cache, settings.beam, settings.readout)
        scores = summarise(self._references.tally([caption.scored_words for caption in captions]))
        scores |= movement([caption.attention for caption in captions])
        scores["loss"] = diagnostics.validation_loss(self.model, photos, self.cache)
        return Validation(scores, captions)

    def boxes(self, image: ImageId, words: Sequence[str]) -> dict[int, list[Box]]:
        """The boxes of the objects that `words` name in a training image, by each word's position.

        A box is its left, top, right and bottom, as shares of the picture.
        """
        objects = self._boxes.objects.get(image, {})
        named = self._boxes.names.find(words)
        return {position: objects[kind] for position, kind in named if kind in objects}

    def encode(self) -> None:
        """Fills the feature cache, and then does the preparation that needs the features."""
        self._introduce()
        self.cache.fill({photo.key: photo.path for photo in self.photos})
        self._fit_novelty_detector()
        checks.check_on_data(self.objective, self.train_batches.first(diagnostics.IMAGES))

    def provenance(self) -> dict[str, Any]:
        """What identifies the data, the encoder, the plug-ins' code and the software."""
        records = ([e.id, e.split, e.captions, key] for e, _, key, *_ in self.photos)
        encoder, hashes = self.model.encoder, plugins.source_hashes(self.settings.training_parts)
        return provenance(records, encoder.identity, encoder.device) | {"plugins": hashes}

    @cached_property
    def _references(self) -> References:
        texts = [photo.example.captions for photo in self.splits["val"]]
        return prepare_references(texts, self.settings.tokenizer)

    @cached_property
    def _boxes(self) -> Boxes:
        boxes = Boxes(self.dataset.instances, [x.example.id for x in self.splits["train"]])
        if not boxes.objects:
            raise CaptioningError(
                f"{self.dataset.origin} has no boxes for its training images. Put them in COCO's "
                "format in annotations/instances_*.json, or use scenes or a COCO data set."
            )
        return boxes

    def _batches_of(self, split: str) -> Batches:
        if split not in self._batches:
            photos = [photo for photo in self.splits[split] if photo.example.captions]
            if not photos:
                raise CaptioningError(f"{self.dataset.origin} has no captioned {split} images.")
            vocabulary, device = self.model.vocabulary, self.model.encoder.device
            self._batches[split] = Batches(photos, self.cache, vocabulary, self.settings, device)
        return self._batches[split]

    def _screen_splits(self) -> None:
        """Drops the validation images that the starting model has learnt, which would favour it."""
        if self.parent:
            val, train = self.splits["val"], self.splits["train"]
            learnt = self.parent.has_learnt(val, self.settings.keep_copies, originals=train)
            self.splits["val"] = [x for x, known in zip(val, learnt, strict=True) if not known]
        for name, photos in self.splits.items():
            if not photos:
                raise CaptioningError(
                    f"{self.dataset.origin} has no usable {name} images. Each split needs at least "
                    "one captioned image that is not a duplicate of another split's, and that the "
                    "model of --init was not trained on. `captioning data` shows what was read."
                )

    def _vocabulary(self, words: Sequence[str]) -> Vocabulary:
        """A fine-tuned model's vocabulary starts with its parent's, so that the weights fit."""
        settings = self.settings
        if not words:
            limits = settings.min_count, settings.max_vocabulary
            own = Vocabulary.build(training_captions(self.photos), *limits, settings.tokenizer)
            words = [*self.parent.vocabulary.words, *own.words] if self.parent else own.words
        return Vocabulary(words, settings.tokenizer)

    def _initialise_model(self) -> None:
        """Gives the model what it must know of its data, and any starting model's weights."""
        model = self.model
        model.remember(self.splits["train"])
        usual = tokenizers.usual_spellings(training_captions(self.photos))
        model.spellings = {word: usual[word] for word in model.vocabulary.words if word in usual}
        bias = fine_tuning.word_bias(model)
        if bias is not None:  # or the first epoch would be spent on learning which words are common
            bias.copy_(self.train_batches.log_frequencies(len(model.vocabulary)))
        if self.parent:
            fine_tuning.inherit(model, self.parent)

    def _fit_novelty_detector(self) -> None:
        keys = sorted(photo.key for photo in self.splits["train"])[:FAMILIAR_IMAGES]
        if len(keys) < novelty.FEWEST:
            return
        grid = self.model.encoder.grid
        # Filled in place: small results, kept between large freed ones, would fragment the heap.
        summaries = torch.empty(len(keys), grid.depth)
        for summary, key in zip(summaries.split(1), keys, strict=True):
            summary.copy_(novelty.mean_cells(torch.from_numpy(self.cache.read([key])), grid))
        self.model.novelty_detectors.append(novelty.NoveltyDetector.fit(summaries))

    def _introduce(self) -> None:
        settings, encoder = self.settings, self.model.encoder
        log.info(
            "Model: %s. Images: %s. %s words, %s, on %s in %s.",
            settings.description,
            ", ".join(f"{len(photos):,} {name}" for name, photos in self.splits.items()),
            f"{len(self.model.vocabulary):,}",
            f"{settings.encoder} {'x'.join(map(str, encoder.shape))}",
            encoder.device,
            settings.precision,
        )
        if settings.data == "scenes":
            log.info(
                "scenes is toy data. For photographs, give --data coco-1k (make: DATA=coco-1k)."
            )


@reporting()
def prepare(config: Config) -> Setup:
    """Reads the data, chooses the settings, fills the feature cache and builds an untrained model.

    It writes no run folder and starts no W&B run. docs/python.md shows a loop on the result.
    """
    plugin_sources.forget_edited()
    config = planning.normalised(config.without("out"))
    with reading(planning.resolve(config)) as dataset:
        settings = choose_settings(config, dataset, config.init)
        checks.check_plugins(settings)
        setup = Setup(settings, dataset, screen(dataset, settings), config.init, trust=config.trust)
        setup.encode()
    return setup


@contextmanager
def reading(settings: Settings) -> Iterator[Dataset]:
    """Reads the data. In the block, the ranks work together and a lack of memory is explained."""
    raised = [name for name in MEMORY_HUNGRY if getattr(settings, name) > max(DEFAULTS[name], 16)]
    lower = [f"{flag(name)} {getattr(settings, name)}" for name in (*raised, "batch_size")]
    remedy = f"Lower {' or '.join(lower)}, or close other programs."
    with distributed.process_group(devices.choose_device(settings.device)), needing_memory(remedy):
        with waiting(f"Reading {settings.data}"):
            dataset = load_dataset(settings, settings.train_images)
        report_reading(settings, dataset)
        yield dataset


def choose_settings(config: Config, dataset: Dataset, start: str | Path | None) -> Settings:
    """Resolves every setting for this data and device. `start` is the model to fine-tune."""
    source = planning.resolve(config)
    known_words = read_model(start)[2]["words"] if start else []
    whole = load_dataset(source) if config.recipe_images else dataset
    data = DataStats.of(whole, config.recipe_images, source.data == "scenes", known_words)
    precision = devices.choose_precision(source.precision, devices.choose_device(source.device))
    settings = replace(planning.resolve(config, data), precision=distributed.from_main(precision))
    chosen = [f"{flag(k)} {value}" for k, value in planning.chosen_from_data(config, data).items()]
    if chosen:
        log.info("Chosen from the data: %s.", ", ".join(chosen))
    fine_tuning.advise(settings, data, len(dataset.split("test")))
    return settings


def screen(dataset: Dataset, settings: Settings) -> list[Photo]:
    """Returns the readable photographs of all splits, without those that leak between splits."""
    tokenizers.announce(dataset.captions(), settings.tokenizer)
    return usable_photos(dataset, SPLITS, settings)


def training_captions(photos: Sequence[Photo]) -> list[str]:
    return [text for x in photos if x.example.split == "train" for text in x.example.captions]


def parent_and_encoder(
    settings: Settings, start: str | Path | None, trust: bool, begun: bool
) -> tuple[Captioner | None, Encoder]:
    """Loads the model to fine-tune, if there is one, and the encoder."""
    if start:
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
    if encoder.spare_weights and not begun:
        raise CaptioningError(
            f"{settings.encoder_weights} holds a larger network than {settings.encoder}, which has "
            f"no layer for its {encoder.spare_weights[0]}. Give --encoder that network's name, as "
            "timm has it."
        )
    return None, encoder

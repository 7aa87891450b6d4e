"""The object that turns photographs into words and attention maps."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from captioning.config.settings import PrecisionName, Settings, whole_number
from captioning.data import copies
from captioning.data.images import (
    Picture,
    PictureSource,
    UnreadableImage,
    as_source,
    is_one_picture,
    load_image,
    load_pixels,
    photos_at,
)
from captioning.data.screening import Photo
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.encoder import Encoder, build_encoder
from captioning.encoders.tiles import USUAL_SIDE, Box, grey_outside
from captioning.inference import attribution, novelty
from captioning.inference.caption import Caption
from captioning.inference.request import Request, Steering, describe
from captioning.model import build_decoder, has_marginal
from captioning.model.attention.readouts import find_readout
from captioning.runs import formats, models
from captioning.runs.models import read_model
from captioning.system import devices, plugins
from captioning.system.console import log, reporting
from captioning.system.errors import CaptioningError
from captioning.system.process import prefetch

SEARCH_ROWS = 384  # hypotheses in one batch of beam search


class Captioner:
    """A trained model. Get one from `captioning.load`."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self.settings, self.vocabulary, self.encoder = settings, vocabulary, encoder
        self.name = Path(settings.out or "model").absolute().name
        with devices.seeded(settings.seed):
            self.decoder = build_decoder(settings, len(vocabulary), encoder.grid)
        self.decoder.to(encoder.device).eval()
        self.seen: set[int] = set()  # short hashes of the files that it was trained on
        self.fingerprints: set[bytes] = set()  # of the same photographs, to tell their copies
        self.novelty_detectors: list[novelty.NoveltyDetector] = []  # one for each data set
        self.spellings: dict[str, str] = {}  # of the words that are written with capitals
        self.ancestors: list[models.Origin] = []  # the models it was fine-tuned from, nearest first

    def caption(
        self,
        photo: Picture,
        *,
        beam: int | None = None,
        readout: str | None = None,
        top: int = 1,
        no_repeat: int | None = None,
        prefix: str | None = None,
        region: Sequence[float] | str | None = None,
    ) -> Caption:
        """Caption a path, bytes, an open file, an (H, W, 3) uint8 array or a PIL image.

        `beam`, `readout` and `no_repeat` default to the model's own.
        No phrase of `no_repeat` words comes twice; 0 allows any. The caption starts with
        `prefix`, and sees only `region`: left, top, right and bottom, as shares from 0 to 1.
        """
        return self._one(photo, self._request(beam, readout, top, no_repeat, prefix, region))

    def caption_many(
        self,
        photos: Iterable[Picture] | Picture,
        *,
        beam: int | None = None,
        readout: str | None = None,
        top: int = 1,
        no_repeat: int | None = None,
        prefix: str | None = None,
        region: Sequence[float] | str | None = None,
    ) -> Iterator[Caption | CaptioningError]:
        """Captions in order, a batch at a time. A bad photograph yields its error, unraised.

        In place of several photographs it takes one, or a folder of them.
        """
        several: Any = [photos] if is_one_picture(photos) else photos
        if isinstance(photos, str | os.PathLike):
            several = photos_at(Path(photos))
        return self._many(several, self._request(beam, readout, top, no_repeat, prefix, region))

    def explain(
        self,
        photo: Picture,
        text: str,
        *,
        readout: str | None = None,
        region: Sequence[float] | str | None = None,
        attention: ArrayLike | None = None,
    ) -> Caption:
        """Where the model looks for each word of `text`, and how likely it finds them.

        It reads the weights in `attention`, (words, rows, columns), in place of its own.
        """
        return self._one(photo, self._forced_request(text, readout, region, attention))

    def attribute(
        self,
        photo: Picture,
        text: str,
        method: attribution.Method = "gradient",
        *,
        readout: str | None = None,
        region: Sequence[float] | str | None = None,
        attention: ArrayLike | None = None,
        steps: int = attribution.STEPS,
    ) -> np.ndarray:
        """(words, rows, columns): how much each word's log-probability owes to each cell's box.

        Integrated gradients take at least `steps`. The other arguments are those of `explain`.
        """
        request = self._forced_request(text, readout, region, attention)
        steering = request.steering
        probe = attribution.Probe(
            self,
            steering.tokens(self.vocabulary)[:-1],
            steering.readout(request.readout, self.encoder.device),
            steering.visible(self.encoder.boxes),
        )
        return attribution.attribute(
            probe, self.image_tensor(photo, steering.region), method, steps
        )

    def in_fp32(self) -> "Captioner":
        """This model, or one that shares its decoder and computes in fp32."""
        if self.encoder.precision == "fp32":
            return self
        model = copy.copy(self)
        model.encoder = copy.deepcopy(self.encoder).float()
        model.encoder.precision = "fp32"
        return model

    def pixels(self, photo: Picture, region: Box | None = None) -> np.ndarray:
        """The photograph as `encoder.encode` takes it: (size, size, 3) bytes.

        Tiles reach beyond a `region`, so for a model of tiles all outside it is greyed.
        """
        source, size = as_source(photo), self.encoder.size
        if region and self.encoder.tiles:
            source = grey_outside(load_image(source, 2 * size), region)
        return load_pixels(source, size)

    def image_tensor(self, photo: Picture, region: Box | None = None) -> Tensor:
        """The photograph as `encoder` takes it: (1, 3, size, size), RGB from 0 to 1."""
        return self.encoder.as_images(torch.tensor(self.pixels(photo, region))[None])

    def token_tensor(self, text: str) -> Tensor:
        """The caption as `decoder` takes it: (1, 1, words + 1), with the end token."""
        steering = Steering.of(self.vocabulary, self.settings.max_words, text, whole=True)
        return torch.tensor([[steering.tokens(self.vocabulary)]])

    @reporting()
    def _request(
        self,
        beam: int | None,
        readout: str | None,
        top: int,
        no_repeat: int | None,
        text: str | None,
        region: Any,
        whole: bool = False,
    ) -> Request:
        beam, readout = self.decoding(beam, readout)
        top = whole_number("top", top)
        no_repeat = None if no_repeat is None else whole_number("no_repeat", no_repeat, 0)
        if top > beam:
            log.warning(
                "--top %d widens the beam from %d to %d, which may change the best caption.",
                *(top, beam, top),
            )
        steering = Steering.of(self.vocabulary, self.settings.max_words, text, region, whole)
        if unknown := self.vocabulary.unknown(steering.words):
            log.warning("Not in the vocabulary, and so read as <unk>: %s.", ", ".join(unknown))
        return Request(max(beam, top), readout, top, no_repeat, steering)

    def _forced_request(
        self, text: str, readout: str | None, region: Any, attention: ArrayLike | None
    ) -> Request:
        """For a caption that is given whole, with any maps of the caller's."""
        request = self._request(1, readout, 1, None, text, region, whole=True)
        steering = request.steering.with_maps(attention, self.encoder.shape[:2])
        return replace(request, steering=steering)

    def _one(self, photo: Picture, request: Request) -> Caption:
        (result,) = self._many([photo], request)
        if isinstance(result, CaptioningError):
            raise result
        return result

    def _many(
        self, photos: Iterable[Picture], request: Request
    ) -> Iterator[Caption | CaptioningError]:
        sources = map(_source_or_error, photos)  # here, as the caller may close each file in turn
        loaded = prefetch(lambda p: self._pixels(p, request.steering.region), sources, threads=2)
        size = min(64, max(1, SEARCH_ROWS // request.beam))
        while batch := list(itertools.islice(loaded, size)):
            captions: Iterator[Caption] = iter(())
            if good := [item for item in batch if isinstance(item, tuple)]:
                images, pixels = zip(*good, strict=True)
                features = self.encoder.encode(np.stack(pixels), fill_batches=False)
                found = self.describe(features, images, request)
                captions = map(self._with_own_boxes, found)
            yield from (next(captions) if isinstance(item, tuple) else item for item in batch)

    def _with_own_boxes(self, caption: Caption) -> Caption:
        """Enlarging a small photograph mixes more of it into a tile, so its boxes are wider."""
        if not self.encoder.tiles:
            return caption
        boxes = self.encoder.tiles.boxes(load_image(caption.image, USUAL_SIDE).size)
        return replace(caption, boxes=boxes, top=[replace(c, boxes=boxes) for c in caption.top])

    def decoding(self, beam: int | None, readout: str | None) -> tuple[int, str]:
        """The caller's choices, checked, or else the model's own."""
        beam = self.settings.beam if beam is None else whole_number("beam", beam)
        readout = readout or self.settings.readout
        if find_readout(readout).mixes_words and not has_marginal(self.settings):
            raise CaptioningError(
                f"--readout {readout} is for hard attention under the votes decoder, and this "
                f"model is {self.settings.attention} under {self.settings.decoder}. Leave it out."
            )
        return beam, readout

    @contextmanager
    def running(self) -> Iterator[None]:
        """The decoder as it captions: no dropout, no gradient, and the encoder's precision."""
        self.decoder.eval()
        with torch.no_grad(), devices.autocast(self.encoder.device, self.encoder.precision):
            yield

    def describe(
        self, features: np.ndarray, images: Sequence[Any], request: Request
    ) -> list[Caption]:
        """Caption images that are already encoded, (B, ..., D)."""
        grids = torch.from_numpy(features).view(-1, *self.encoder.shape).to(self.encoder.device)
        if request.no_repeat is None:
            request = replace(request, no_repeat=self.settings.no_repeat)
        with self.running():
            found = describe(
                self.decoder,
                self.vocabulary,
                self.settings,
                grids,
                self.encoder.boxes,
                images,
                request,
            )
        known = [] if request.brief else self.novelty_detectors
        doubts = novelty.unfamiliar(known, grids.flatten(1, 2), self.encoder.grid)
        model = f"{self.name}: {replace(self.settings, readout=request.readout).description}"
        ranked = (
            [replace(c, unfamiliar=doubt, spellings=self.spellings, model=model) for c in captions]
            for captions, doubt in zip(found, doubts, strict=True)
        )
        return [replace(captions[0], top=captions) for captions in ranked]

    def remember(self, photos: Sequence[Photo]) -> None:
        """Notes that it is trained on these."""
        self.seen |= {_short_hash(photo.key) for photo in photos}
        self.fingerprints |= {photo.fingerprint for photo in photos}

    def has_learnt(self, photos: Sequence[Photo]) -> list[bool]:
        """Whether it was trained on each photograph, or on a copy of it."""
        groups = copies.copy_groups([*(x.fingerprint for x in photos), *self.fingerprints])
        learnt, pairs = set(groups[len(photos) :]), zip(photos, groups, strict=False)
        return [group in learnt or _short_hash(photo.key) in self.seen for photo, group in pairs]

    def save(self, path: Path) -> None:
        tensors = {f"decoder.{name}": x for name, x in self.decoder.state_dict().items()}
        tensors["seen"] = torch.tensor(sorted(self.seen), dtype=torch.int64)
        tensors["fingerprints"] = torch.from_numpy(copies.as_rows(list(self.fingerprints)))
        tensors |= novelty.to_tensors(self.novelty_detectors)
        header: dict[str, Any] = {"words": self.vocabulary.words, "encoder": self.encoder.digest}
        header |= {"spellings": self.spellings, "ancestors": self.ancestors}
        formats.write_tensors(path, "model", tensors, models.shareable(self.settings) | header)

    def take_weights(self, tensors: dict[str, Tensor]) -> None:
        """From the tensors that `save` wrote."""
        own = {
            name.removeprefix("decoder."): x
            for name, x in tensors.items()
            if name.startswith("decoder.")
        }
        self.decoder.load_state_dict(own)

    def _pixels(
        self, photo: PictureSource | UnreadableImage, region: Box | None
    ) -> tuple[PictureSource, np.ndarray] | UnreadableImage:
        if isinstance(photo, UnreadableImage):
            return photo
        try:
            return photo, self.pixels(photo, region)
        except UnreadableImage as error:
            return error.with_traceback(None)


def _source_or_error(photo: Picture) -> PictureSource | UnreadableImage:
    try:
        return as_source(photo)
    except UnreadableImage as error:
        return error


def _short_hash(key: str) -> int:
    return int(key[:15], 16)


@reporting()
def load(
    path: str | Path,
    *,
    device: str = "auto",
    encoder_weights: str | Path | None = None,
    precision: PrecisionName | None = None,
    trust: bool = False,
) -> Captioner:
    """Open a run folder, a model file, "demo-soft", "demo-hard" or "hf://owner/name".

    `encoder_weights` says where a local weights file is now, if the model was trained with one.
    `precision` is by default the model's own, or fp32 where the device lacks bf16.
    `trust` allows importing the plug-ins that the model names.
    """
    settings, tensors, header = read_model(path)
    plugins.require_trust(path, settings.parts, trust)
    if encoder_weights:
        settings = replace(settings, encoder_weights=str(Path(encoder_weights).absolute()))
    if models.is_elided(settings.encoder_weights):
        raise CaptioningError(
            f"{path} was trained with the encoder's weights in {settings.encoder_weights}. Put "
            "that file beside it, or give it as --encoder-weights."
        )
    place = devices.choose_device(device)
    precision = precision or ("auto" if settings.precision == "bf16" else "fp32")
    encoder = build_encoder(settings, place, devices.choose_precision(precision, place))
    if header.get("encoder", "") not in (None, encoder.digest):  # None: it was not recorded
        raise CaptioningError(
            f"{path} was trained on other {settings.encoder} weights than these. Give the file "
            "that it was trained with as --encoder-weights."
        )
    try:
        vocabulary = Vocabulary(header["words"], settings.tokenizer)
        model = Captioner(settings, vocabulary, encoder)
        model.name = models.labels([str(path)])[0]
        model.seen = set(tensors["seen"].tolist())
        model.fingerprints = {bytes(row.numpy()) for row in tensors["fingerprints"]}
        model.take_weights(tensors)
        model.novelty_detectors = novelty.from_tensors(tensors)
        model.spellings, model.ancestors = dict(header["spellings"]), list(header["ancestors"])
    except (KeyError, TypeError, RuntimeError) as error:
        remedy = "Copy the file again."
        if any(map(plugins.is_plugin, settings.parts)):
            remedy = "Install the version of its plug-ins that it was trained with."
        raise CaptioningError(f"{path} is damaged, or does not fit ({error}). {remedy}") from error
    return model

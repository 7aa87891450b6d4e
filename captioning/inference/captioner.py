"""`Captioner`, which turns photographs into words and attention maps, and `load`."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils._pytree import tree_map_only

from captioning.config.settings import PrecisionName, Settings, whole_number
from captioning.data import fingerprints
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
from captioning.data.vocabulary import END, Vocabulary
from captioning.encoders.encoder import Encoder, build_encoder
from captioning.encoders.tiles import PHOTO_SIDE, Box, grey_outside
from captioning.inference import attribution, novelty, repeats, training_images
from captioning.inference.caption import Caption
from captioning.inference.request import Request, checked_maps, checked_region, checked_words
from captioning.model import build_decoder, has_marginal
from captioning.model.attention.readouts import find_readout
from captioning.model.generate import Hypotheses, beam_search, penalised_log_prob
from captioning.runs import formats, models
from captioning.runs.models import read_model
from captioning.system import devices, plugins
from captioning.system.console import log, reporting
from captioning.system.errors import CaptioningError
from captioning.system.process import prefetch, reading_threads

SEARCH_ROWS = 384  # hypotheses in one batch of beam search
ALTERNATIVES = 5  # the likeliest words that are reported at each position
ROOM = 10  # words that may follow a prefix, however long it is


class Captioner:
    """An encoder, a decoder and a vocabulary. `captioning.load` and `prepare` give you one."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self.settings, self.vocabulary, self.encoder = settings, vocabulary, encoder
        with devices.seeded(settings.seed):
            self.decoder = build_decoder(settings, len(vocabulary), encoder.grid)
        self.decoder.to(encoder.device).eval()
        self.name = Path(settings.out or "model").absolute().name
        self.seen: set[int] = set()  # short hashes of the files that it was trained on
        # Summaries of the same photographs, by which their duplicates are recognised. Each has a
        # sketch, or else a perceptual hash.
        self.sketches: set[bytes] = set()
        self.fingerprints: set[bytes] = set()
        self.novelty_detectors: list[novelty.NoveltyDetector] = []  # one for each data set
        self.spellings: dict[str, str] = {}  # words written with capitals, such as tv: TV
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

        `beam`, `readout` and `no_repeat` default to the model's own. `no_repeat=3` forbids any
        phrase of three words to come twice, and 0 allows all repeats. The caption starts with
        `prefix`. It attends only to `region`: left, top, right and bottom, as shares from 0 to 1.
        The result's `top` holds the best `top` captions.
        """
        return self._one(photo, self.request(prefix, region, readout, beam, top, no_repeat))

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
        """Yields a caption for each photograph, in order, working a batch at a time.

        `photos` may also be a single photograph or a folder. For an unreadable photograph the error
        is yielded instead of raised, so that the others are still captioned.
        """
        several: Any = [photos] if is_one_picture(photos) else photos
        if isinstance(photos, str | os.PathLike):
            several = photos_at(Path(photos))
        return self._many(several, self.request(prefix, region, readout, beam, top, no_repeat))

    def explain(
        self,
        photo: Picture,
        text: str,
        *,
        readout: str | None = None,
        region: Sequence[float] | str | None = None,
        attention: ArrayLike | None = None,
    ) -> Caption:
        """Teacher-forces `text`. Returns where the model looks for each word, and how likely it is.

        If `attention` is given, (words, rows, columns), the model reads those weights instead of
        its own.
        """
        return self._one(photo, self.request(text, region, readout, whole=True, maps=attention))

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
        request = self.request(text, region, readout, whole=True, maps=attention)
        image = self.image_tensor(photo, request.region)
        with devices.in_eval_mode(self.decoder):
            return self.probe(request).attribute(image, range(len(request.words)), method, steps)

    def pixels(self, photo: Picture, region: Box | None = None) -> np.ndarray:
        """The photograph as `encoder.encode` takes it: (size, size, 3) bytes.

        A tile can reach beyond a `region`, so for a model with tiles everything outside the region
        is made grey.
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
        words = checked_words(text, self.vocabulary, self.settings.max_words, whole=True)
        return torch.tensor([[[*self.vocabulary.ids(words), END]]])

    @reporting()
    def request(
        self,
        text: str | None,
        region: Any,
        readout: str | None,
        beam: int | None = None,
        top: int = 1,
        no_repeat: int | None = None,
        *,
        whole: bool = False,
        maps: ArrayLike | None = None,
    ) -> Request:
        """Checks a caller's arguments. `text` is the caption's start, or with `whole` all of it."""
        beam, readout = self.decoding(1 if whole else beam, readout)
        top = whole_number("top", top)
        if top > beam:
            log.warning(
                "--top %d widens the beam from %d to %d, which may change the best caption.",
                *(top, beam, top),
            )
        words = checked_words(text, self.vocabulary, self.settings.max_words, whole)
        unknown = self.vocabulary.unknown(words)
        if unknown:
            log.warning("Not in the vocabulary, and so read as <unk>: %s.", ", ".join(unknown))
        no_repeat = None if no_repeat is None else whole_number("no_repeat", no_repeat, 0)
        region = None if region is None else checked_region(region)
        maps = None if maps is None else checked_maps(maps, words, self.encoder.shape[:2])
        return Request(max(beam, top), readout, top, no_repeat, words, whole, region, maps)

    def decoding(self, beam: int | None, readout: str | None) -> tuple[int, str]:
        """Returns the beam width and read-out: the caller's, checked, or else the model's own."""
        beam = self.settings.beam if beam is None else whole_number("beam", beam)
        readout = readout or self.settings.readout
        if find_readout(readout).mixes_words and not has_marginal(self.settings):
            raise CaptioningError(
                f"--readout {readout} is for hard attention with a decoder that gives "
                "p(word | cell) for every cell, such as votes without a step of your own. This "
                f"model has {self.settings.attention} attention and the decoder "
                f"{self.settings.decoder}. Choose another --readout."
            )
        return beam, readout

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the decoder for inference: no dropout, no gradient, and the encoder's precision."""
        device, precision = self.encoder.device, self.encoder.precision
        with (
            devices.in_eval_mode(self.decoder),
            torch.no_grad(),
            devices.autocast(device, precision),
        ):
            yield

    def probe(self, request: Request) -> attribution.Probe:
        """The model teacher-forced on the request's words, for attribution."""
        encoder, tokens = self.encoder, self.vocabulary.ids(request.words)
        readout, visible = request.reader(encoder.device), request.visible(encoder.boxes)
        return attribution.Probe(encoder, self.decoder, tokens, readout, visible)

    def _one(self, photo: Picture, request: Request) -> Caption:
        source = as_source(photo)
        pixels = self.pixels(source, request.region)[None]
        return self.describe(self.encoder.encode(pixels, fill_batches=False), [source], request)[0]

    def _many(
        self, photos: Iterable[Picture], request: Request
    ) -> Iterator[Caption | CaptioningError]:
        def read(source: Any) -> tuple[PictureSource, np.ndarray]:
            return source, self.pixels(source, request.region)

        # Open files are read here and not on the threads, as the caller may close each in turn.
        sources = (_or_error(as_source, photo) for photo in photos)
        loaded = prefetch(lambda source: _or_error(read, source), sources, reading_threads())
        size = min(64, max(1, SEARCH_ROWS // request.beam))
        while batch := list(itertools.islice(loaded, size)):
            good = [item for item in batch if isinstance(item, tuple)]
            if good:
                images, pixels = zip(*good, strict=True)
                features = self.encoder.encode(np.stack(pixels), fill_batches=False)
                captions = iter(self.describe(features, images, request))
            yield from (next(captions) if isinstance(item, tuple) else item for item in batch)

    def _search(self, cells: Tensor, request: Request, visible: Tensor | None) -> Hypotheses:
        """Runs beam search. Returns each image's best `request.top` captions, on the CPU."""
        settings, given = self.settings, self.vocabulary.ids(request.words)
        no_repeat = settings.no_repeat if request.no_repeat is None else request.no_repeat
        steered = visible is not None and not visible.all()
        bans_recent = steered and no_repeat and len(self.vocabulary) >= repeats.FEWEST_WORDS
        found = beam_search(
            self.decoder,
            cells,
            request.reader(cells.device),
            request.beam,
            max(settings.max_words, len(given) + ROOM if given else 0),
            settings.length_penalty,
            no_repeat,
            [*given, END] if request.whole else given,
            visible,
            0 if request.brief else ALTERNATIVES,
            repeats.RecentWords(self.decoder) if bans_recent else None,
        )
        return tree_map_only(Tensor, lambda x: x[:, : request.top].cpu(), found)

    def _posterior(self, cells: Tensor, tokens: Tensor, visible: Tensor | None) -> Tensor | None:
        """p(cell | word), or None if the decoder cannot give it.

        It takes a few images at a time, because each needs a row of logits for every cell.
        """
        if not self.decoder.gives_cell_log_probs():
            return None
        parts = zip(cells.split(8), tokens.split(8), strict=True)
        found = [self.decoder.cell_log_probs(*part, 0, visible).posterior for part in parts]
        return torch.cat(found).cpu()

    def describe(
        self, features: np.ndarray, images: Sequence[Any], request: Request
    ) -> list[Caption]:
        """Caption images that are already encoded, (B, ..., D)."""
        encoder, vocabulary, given = self.encoder, self.vocabulary, request.words
        rows, columns, depth = encoder.shape
        cells = torch.from_numpy(features).view(-1, rows * columns, depth).to(encoder.device)
        visible = request.visible(encoder.boxes)
        with self.running():
            trace, rivals, rival_log_probs, banned = self._search(cells, request, visible)
            posterior = None if request.brief else self._posterior(cells, trace.tokens, visible)
        scores = penalised_log_prob(trace, self.settings.length_penalty)
        alpha, names = trace.log_alpha.exp(), np.array(vocabulary.words, object)[rivals.numpy()]
        detectors = [] if request.brief else self.novelty_detectors
        unfamiliar = novelty.unfamiliar(detectors, cells, encoder.grid)
        description = replace(self.settings, readout=request.readout).description

        def caption(b: int, n: int, boxes: np.ndarray) -> Caption:
            words = [*given, *vocabulary.decode(trace.tokens[b, n, len(given) :].tolist())]
            own = b, n, slice(len(words))

            def maps(x: Tensor) -> np.ndarray:  # without a sentinel's share
                return x[own][:, : rows * columns].unflatten(1, (rows, columns)).numpy().copy()

            chances = zip(names[own], rival_log_probs[own].exp().tolist(), strict=True)
            bans = zip(names[own], banned[own].numpy(), strict=True)
            return Caption(
                words=words,
                log_prob=trace.log_prob[b, n].sum().item(),
                score=scores[b, n].item(),
                word_log_probs=trace.log_prob[own].numpy().copy(),
                alternatives=[list(zip(*pair, strict=True)) for pair in chances],
                banned=[others[ruled_out].tolist() for others, ruled_out in bans],
                attention=maps(trace.weights),
                distribution=maps(alpha),
                posterior=None if posterior is None else maps(posterior),
                picture_share=maps(trace.weights).sum((1, 2)) if self.decoder.sentinel else None,
                boxes=boxes.copy(),
                visible=None if visible is None else visible.view(rows, columns).numpy(),
                image=images[b],
                unfamiliar=unfamiliar[b],
                unknown=vocabulary.unknown(given),
                forced=len(given),
                model=f"{self.name}: {description}",
                readout=request.readout,
                tokenizer=vocabulary.tokenizer,
                spellings=self.spellings,
                cut=END not in trace.tokens[b, n],
            )

        results = []
        for b, count in enumerate(trace.mask.any(-1).sum(-1).tolist()):
            boxes = encoder.boxes
            if encoder.tiles and not request.brief:  # a small photograph's tiles reach further
                boxes = encoder.tiles.boxes(load_image(images[b], PHOTO_SIDE).size)
            top = [caption(b, n, boxes) for n in range(count)]
            results.append(replace(top[0], top=top))
        return results

    def remember(self, photos: Sequence[Photo]) -> None:
        """Records that the model is trained on these, so that they are never scored."""
        self.seen |= {_short_hash(photo.key) for photo in photos}
        self.sketches |= {photo.sketch for photo in photos}

    def remember_stored(self, tensors: dict[str, Tensor]) -> None:
        """Adds the training images that a model file's `tensors` record."""
        self.seen |= set(tensors["seen"].tolist())
        self.sketches |= {row.tobytes() for row in tensors["sketches"].numpy()}
        self.fingerprints |= {row.tobytes() for row in tensors["fingerprints"].numpy()}

    def has_learnt(
        self, photos: Sequence[Photo], keep_copies: bool = False, originals: Iterable[Photo] = ()
    ) -> list[bool]:
        """Whether the model was trained on each photograph, or on a duplicate of it.

        With `keep_copies`, only a file that is identical to a training file counts. `originals`
        are other photographs at hand. Those that are training files are compared with `photos`
        pixel by pixel, which is more reliable than the summaries that the model keeps.
        """
        identical = [_short_hash(photo.key) in self.seen for photo in photos]
        if keep_copies:
            return identical
        others = [photo for photo, known in zip(photos, identical, strict=True) if not known]
        at_hand = (x for x in itertools.chain(photos, originals) if _short_hash(x.key) in self.seen)
        found = iter(
            training_images.find_duplicates(others, at_hand, self.sketches, self.fingerprints)
        )
        return [known or next(found) for known in identical]

    def save(self, path: str | Path) -> None:
        """Writes a model file, which `captioning.load` and every command can open."""
        tensors = {f"decoder.{name}": x for name, x in self.decoder.state_dict().items()}
        tensors["seen"] = torch.tensor(sorted(self.seen), dtype=torch.int64)
        tensors["sketches"] = torch.tensor(fingerprints.sketch_rows(sorted(self.sketches)))
        hashes = fingerprints.fingerprint_rows(sorted(self.fingerprints))
        tensors["fingerprints"] = torch.tensor(hashes)
        tensors |= novelty.to_tensors(self.novelty_detectors)
        header: dict[str, Any] = {"words": self.vocabulary.words, "encoder": self.encoder.digest}
        header |= {"spellings": self.spellings, "ancestors": self.ancestors}
        formats.write_tensors(
            Path(path), "model", tensors, models.shareable(self.settings) | header
        )

    def take_weights(self, tensors: dict[str, Tensor]) -> None:
        """Loads the decoder's weights from the tensors of a model file."""
        own = (name for name in tensors if name.startswith("decoder."))
        self.decoder.load_state_dict({name.removeprefix("decoder."): tensors[name] for name in own})


def _or_error(work: Callable[[Any], Any], photo: Any) -> Any:
    """Returns `work(photo)`, or the `UnreadableImage` from this step or an earlier one."""
    try:
        return photo if isinstance(photo, UnreadableImage) else work(photo)
    except UnreadableImage as error:
        return error.with_traceback(None)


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
    """Open a run folder, a model file, "demo-soft", "demo-hard", "demo-best" or "hf://owner/name".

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
        model.remember_stored(tensors)
        model.take_weights(tensors)
        model.novelty_detectors = novelty.from_tensors(tensors)
        model.spellings, model.ancestors = dict(header["spellings"]), list(header["ancestors"])
    except (KeyError, TypeError, RuntimeError) as error:
        remedy = "Copy the file again."
        if any(map(plugins.is_plugin, settings.parts)):
            remedy = "Install the version of its plug-ins that it was trained with."
        raise CaptioningError(f"{path} is damaged, or does not fit ({error}). {remedy}") from error
    return model

"""The object that turns photographs into words and attention maps."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captioning import devices, plugins
from captioning.attention.readouts import find_readout
from captioning.config import PrecisionName, check_range
from captioning.console import reporting
from captioning.data.images import UnreadableImage, load_pixels
from captioning.data.text import Vocabulary
from captioning.errors import CaptioningError
from captioning.model import familiarity
from captioning.model.building import build_decoder, build_encoder
from captioning.model.encoders.encoder import Encoder
from captioning.model.forcing import Forcing
from captioning.model.search import beam_search, merit
from captioning.model.trace import Trace
from captioning.result import Caption
from captioning.runs import formats
from captioning.settings import Settings
from captioning.threads import prefetch

Picture = str | Path | Image.Image
SEARCH_ROWS = 384  # hypotheses in one batch of beam search


class Captioner:
    """A trained model. Get one from `captioning.load`."""

    def __init__(
        self, settings: Settings, vocabulary: Vocabulary, encoder: Encoder, seen: Iterable[int] = ()
    ) -> None:
        self.settings, self.vocabulary, self.encoder = settings, vocabulary, encoder
        self.decoder = build_decoder(settings, len(vocabulary), encoder.grid)
        self.decoder.to(encoder.device).eval()
        self.seen = set(seen)  # short hashes of the photographs that it was trained on
        self.familiar: list[familiarity.Familiar] = []  # one for each data set that it has learnt

    def caption(
        self,
        photo: Picture,
        *,
        beam: int | None = None,
        readout: str | None = None,
        top: int = 1,
        no_repeat: int | None = None,
    ) -> Caption:
        """Caption a path or a PIL image. `beam` and `readout` default to the model's own.

        With `no_repeat`, no phrase of that many words comes twice.
        """
        (result,) = self.caption_many(
            [photo], beam=beam, readout=readout, top=top, no_repeat=no_repeat
        )
        if isinstance(result, CaptioningError):
            raise result
        return result

    def caption_many(
        self,
        photos: Iterable[Picture],
        *,
        beam: int | None = None,
        readout: str | None = None,
        top: int = 1,
        no_repeat: int | None = None,
    ) -> Iterator[Caption | CaptioningError]:
        """Captions in order, a batch at a time. A bad photograph yields its error, unraised."""
        beam, readout = self.decoding(beam, readout)
        check_range("top", top)
        if no_repeat is not None:
            check_range("no_repeat", no_repeat)
        beam = max(beam, top)
        sources = (p if isinstance(p, Image.Image) else Path(p) for p in photos)
        loaded = prefetch(self._pixels, sources, threads=2)
        while batch := list(itertools.islice(loaded, min(64, max(1, SEARCH_ROWS // beam)))):
            captions: Iterator[Caption] = iter(())
            if good := [item for item in batch if isinstance(item, tuple)]:
                images, pixels = zip(*good, strict=True)
                features = self.encoder(np.stack(pixels))
                captions = iter(
                    self.describe(features, list(images), beam, readout, top, no_repeat)
                )
            yield from (next(captions) if isinstance(item, tuple) else item for item in batch)

    def decoding(self, beam: int | None, readout: str | None) -> tuple[int, str]:
        """The caller's choices, checked, or else the model's own."""
        check_range("beam", beam := self.settings.beam if beam is None else beam)
        find_readout(readout := readout or self.settings.readout)
        return beam, readout

    @contextmanager
    def running(self) -> Iterator[None]:
        """The decoder as it captions: no dropout, no gradient, and the encoder's precision."""
        self.decoder.eval()
        with torch.no_grad(), devices.autocast(self.encoder.device, self.encoder.precision):
            yield

    def describe(
        self,
        features: np.ndarray,
        images: Sequence[Any],
        beam: int,
        readout: str,
        top: int = 1,
        no_repeat: int | None = None,
        brief: bool = False,
    ) -> list[Caption]:
        """Caption images that are already encoded, (B, ..., D).

        `brief` leaves out what scoring has no use for: the posterior, and the familiarity.
        """
        limit, penalty = self.settings.max_words, self.settings.length_penalty
        cells = torch.from_numpy(features).flatten(1, -2).to(self.encoder.device)
        with self.running():
            found = beam_search(
                self.decoder, cells, find_readout(readout), beam, limit, penalty, no_repeat
            )
            trace = Trace(*(x[:, :top].cpu() for x in found))
            maps = [trace.weights, trace.log_alpha.exp()]
            if not brief and self.settings.decoder == "votes":
                maps.append(self._posterior(cells, trace.tokens))
        merits = merit(trace, penalty)
        unfamiliar = familiarity.unfamiliar(
            [] if brief else self.familiar, cells, self.encoder.grid
        )

        def caption(b: int, n: int) -> Caption:
            words = self.vocabulary.decode(trace.tokens[b, n].tolist())
            read, before, *after = (
                x[b, n, : len(words)].unflatten(1, self.encoder.shape[:2]).numpy().copy()
                for x in maps
            )
            log_prob, ranked_by = trace.log_prob[b, n].sum().item(), merits[b, n].item()
            return Caption(
                words,
                log_prob,
                ranked_by,
                read,
                before,
                readout,
                images[b],
                posterior=after[0] if after else None,
                unfamiliar=unfamiliar[b],
            )

        ranked = [
            [caption(b, n) for n in range(count)]
            for b, count in enumerate(trace.mask.any(-1).sum(-1))
        ]
        return [replace(captions[0], top=captions) for captions in ranked]

    def _posterior(self, cells: Tensor, tokens: Tensor) -> Tensor:
        """A few images at a time, as each needs a row of logits for every cell."""
        parts = zip(cells.split(8), tokens.split(8), strict=True)
        return torch.cat([Forcing(self.decoder, *part).ballot().posterior.cpu() for part in parts])

    def save(self, path: Path) -> None:
        tensors = {f"decoder.{name}": x for name, x in self.decoder.state_dict().items()}
        tensors["seen"] = torch.tensor(sorted(self.seen), dtype=torch.int64)
        tensors |= familiarity.to_tensors(self.familiar)
        config = asdict(replace(self.settings, out=None, cache=None))
        header = {"config": config, "words": self.vocabulary.words, "encoder": self.encoder.digest}
        formats.write_tensors(path, "model", tensors, header)

    def take_weights(self, tensors: dict[str, Tensor]) -> None:
        """From the tensors that `save` wrote."""
        own = {
            name.removeprefix("decoder."): x
            for name, x in tensors.items()
            if name.startswith("decoder.")
        }
        self.decoder.load_state_dict(own)

    def _pixels(
        self, photo: Path | Image.Image
    ) -> tuple[Path | Image.Image, np.ndarray] | UnreadableImage:
        try:
            return photo, load_pixels(photo, self.encoder.size)
        except UnreadableImage as error:
            return error.with_traceback(None)


def short_hash(key: str) -> int:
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
    """Open a run folder or its model file.

    `encoder_weights` says where a local weights file is now, if the model was trained with one.
    `precision` is by default the model's own, or fp32 where the device lacks bf16.
    `trust` allows importing the plug-ins that the model names.
    """
    settings, tensors, header = formats.read_model(path)
    plugins.require_trust(path, settings.parts, trust)
    if encoder_weights:
        settings = replace(settings, encoder_weights=str(Path(encoder_weights).absolute()))
    place = devices.choose_device(device)
    precision = precision or ("auto" if settings.precision == "bf16" else "fp32")
    encoder = build_encoder(settings, place, devices.choose_precision(precision, place))
    if encoder.digest != header.get("encoder"):
        raise CaptioningError(
            f"{path} was trained on other {settings.encoder} weights than these. Give the file "
            "that it was trained with as --encoder-weights."
        )
    try:
        model = Captioner(settings, Vocabulary(header["words"]), encoder, tensors["seen"].tolist())
        model.take_weights(tensors)
        model.familiar = familiarity.from_tensors(tensors)
    except (KeyError, TypeError, RuntimeError) as error:
        remedy = "Copy the file again."
        if any(map(plugins.is_plugin, settings.parts)):
            remedy = "Install the version of its plug-ins that it was trained with."
        raise CaptioningError(f"{path} is damaged, or does not fit ({error}). {remedy}") from error
    return model

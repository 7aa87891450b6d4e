"""The object that turns photographs into words and attention maps."""

import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from captioning import distributed, run
from captioning.attention.readouts import READOUTS
from captioning.config import Config, ReadoutName, check_range, known
from captioning.data.images import UnreadableImage, load_image, load_pixels
from captioning.data.text import Vocabulary, detokenize
from captioning.errors import CaptioningError
from captioning.model.decoder import Decoder, Trace
from captioning.model.encoder import Encoder
from captioning.model.search import beam_search, ranking_score
from captioning.threads import prefetch
from captioning.viz import overlays

Picture = str | Path | Image.Image
SEARCH_ROWS = 384  # hypotheses in one batch of beam search


@dataclass(frozen=True, eq=False)
class Caption:
    """A caption and where the model looked. It shows itself in a notebook."""

    words: list[str]
    log_prob: float
    score: float  # what the search ranks by: `log_prob` under the length penalty
    attention: np.ndarray = field(repr=False)  # (words, rows, columns): the weights that were read
    distribution: np.ndarray = field(repr=False)  # the same shape: what a hard model chose from
    readout: ReadoutName
    image: Path | Image.Image = field(repr=False)
    top: list["Caption"] = field(default_factory=list, repr=False)  # the best few, this one first

    @property
    def text(self) -> str:
        return detokenize(self.words)

    def overlay(self, columns: int = 6) -> Image.Image:
        """The photograph once per word: smooth for soft attention, the cell read for hard."""
        return overlays.figure(*self._drawing(), columns=columns)

    def save_gif(self, path: str | Path) -> None:
        """The overlay as an animation, a frame per word."""
        overlays.save_gif(Path(path), *self._drawing())

    def _drawing(self) -> tuple[Image.Image, list[str], np.ndarray, bool]:
        photo = load_image(self.image, overlays.FRAME_SIDE)
        return photo, self.words, self.attention, self.readout != "expected"

    def _repr_png_(self) -> bytes:
        self.overlay().save(content := io.BytesIO(), "PNG")
        return content.getvalue()


class Captioner:
    """A trained model. Get one from `captioning.load`."""

    def __init__(
        self, config: Config, vocabulary: Vocabulary, encoder: Encoder, seen: Iterable[int] = ()
    ) -> None:
        self.config, self.vocabulary, self.encoder = config, vocabulary, encoder
        self.decoder = Decoder(config, len(vocabulary), encoder.shape).to(encoder.device).eval()
        self.seen = set(seen)  # short hashes of the photographs that it was trained on

    def caption(
        self,
        photo: Picture,
        *,
        beam: int | None = None,
        readout: ReadoutName | None = None,
        top: int = 1,
    ) -> Caption:
        """Caption a path or a PIL image. `beam` and `readout` default to the model's own."""
        (result,) = self.caption_many([photo], beam=beam, readout=readout, top=top)
        if isinstance(result, CaptioningError):
            raise result
        return result

    def caption_many(
        self,
        photos: Iterable[Picture],
        *,
        beam: int | None = None,
        readout: ReadoutName | None = None,
        top: int = 1,
    ) -> Iterator[Caption | CaptioningError]:
        """Captions in order, a batch at a time. A bad photograph yields its error, unraised."""
        beam, readout = self.decoding(beam, readout)
        check_range("top", top)
        beam = max(beam, top)
        sources = (p if isinstance(p, Image.Image) else Path(p) for p in photos)
        loaded = prefetch(self._pixels, sources, threads=2)
        while batch := list(itertools.islice(loaded, min(64, max(1, SEARCH_ROWS // beam)))):
            captions: Iterator[Caption] = iter(())
            if good := [item for item in batch if isinstance(item, tuple)]:
                images, pixels = zip(*good, strict=True)
                features = self.encoder(np.stack(pixels))
                captions = iter(self.describe(features, list(images), beam, readout, top))
            yield from (next(captions) if isinstance(item, tuple) else item for item in batch)

    def decoding(self, beam: int | None, readout: ReadoutName | None) -> tuple[int, ReadoutName]:
        """The caller's choices, checked, or else the model's own."""
        check_range("beam", beam := self.config.beam if beam is None else beam)
        if (readout := readout or self.config.readout) not in READOUTS:
            raise CaptioningError(
                f"--readout cannot be {readout!r}. Choose from: {', '.join(READOUTS)}."
            )
        return beam, readout

    def describe(
        self, features: np.ndarray, images: list[Any], beam: int, readout: ReadoutName, top: int = 1
    ) -> list[Caption]:
        """Caption images that are already encoded, (B, ..., D)."""
        config, device = self.config, self.encoder.device
        cells = torch.from_numpy(features).flatten(1, -2).to(device)
        # Full precision on every device, so that a caption does not depend on where it is made.
        found = beam_search(
            self.decoder.eval(),
            cells,
            READOUTS[readout],
            beam,
            config.max_words,
            config.length_penalty,
        )
        trace = Trace(*(x[:, :top].cpu() for x in found))
        scores = ranking_score(trace, config.length_penalty)

        def caption(b: int, n: int) -> Caption:
            words = self.vocabulary.decode(trace.tokens[b, n].tolist())
            weights, log_alpha = (
                x[b, n, : len(words)].unflatten(1, self.encoder.shape[:2]).clone()
                for x in (trace.weights, trace.log_alpha)
            )
            log_prob, score = trace.log_prob[b, n].sum().item(), scores[b, n].item()
            return Caption(
                words, log_prob, score, weights.numpy(), log_alpha.exp().numpy(), readout, images[b]
            )

        ranked = [
            [caption(b, n) for n in range(count)]
            for b, count in enumerate(trace.mask.any(-1).sum(-1))
        ]
        return [replace(captions[0], top=captions) for captions in ranked]

    def save(self, path: Path) -> None:
        tensors = {f"decoder.{name}": x for name, x in self.decoder.state_dict().items()}
        tensors["seen"] = torch.tensor(sorted(self.seen), dtype=torch.int64)
        config = asdict(replace(self.config, out=None, cache=None))
        header = {"config": config, "words": self.vocabulary.words, "encoder": self.encoder.digest}
        run.write_tensors(path, "model", tensors, header)

    def take_weights(self, tensors: dict[str, torch.Tensor]) -> None:
        """From the tensors that `save` wrote."""
        own = {name.removeprefix("decoder."): x for name, x in tensors.items() if name != "seen"}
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


def load(
    path: str | Path, *, device: str = "auto", encoder_weights: str | None = None
) -> Captioner:
    """Open a run folder or its model file.

    `encoder_weights` says where a local weights file is now, if the model was trained with one.
    """
    file = run.Run(Path(path)).model_file if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise CaptioningError(
            f"{file} does not exist. Give a model file, or a run folder that has trained for an "
            "epoch, such as runs/scenes-soft."
        )
    tensors, header = run.read_tensors(file, "model")
    config = run.parse_config(header, file)
    if encoder_weights:
        config = replace(config, encoder_weights=str(Path(encoder_weights).absolute()))
    encoder = build_encoder(config, distributed.choose_device(device))
    if encoder.digest != header.get("encoder"):
        raise CaptioningError(
            f"{file} was trained on other {config.encoder} weights than these. Give the file "
            "that it was trained with as --encoder-weights."
        )
    try:
        model = Captioner(config, Vocabulary(header["words"]), encoder, tensors["seen"].tolist())
        model.take_weights(tensors)
    except (KeyError, TypeError, RuntimeError) as error:
        raise CaptioningError(f"{file} is damaged ({error}). Copy the file again.") from error
    return model


def build_encoder(config: Config, device: torch.device) -> Encoder:
    return Encoder(known(config.encoder), config.image_size, config.encoder_weights, device)

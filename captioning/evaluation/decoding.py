"""Runs a model over photographs whose features are cached, sharing the work among the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from captioning.data.screening import Photo
from captioning.encoders.cache import FeatureCache
from captioning.evaluation.grounding import Attended
from captioning.inference.caption import Caption
from captioning.inference.captioner import SEARCH_ROWS, Captioner
from captioning.inference.request import Request
from captioning.model.attention.readouts import Pick, Readout, find_readout
from captioning.model.teacher_forcing import pad
from captioning.system import devices, distributed
from captioning.system.console import progress
from captioning.system.process import in_chunks

Item = TypeVar("Item")
T = TypeVar("T")


def decode(
    model: Captioner,
    photos: Sequence[Photo],
    cache: FeatureCache,
    beam: int,
    readout: str,
    brief: bool = True,
) -> list[Caption]:
    """Captions each photograph by beam search. A `brief` caption has only what scoring needs."""

    def batch(photos: Sequence[Photo]) -> list[Caption]:
        features = cache.read([photo.key for photo in photos])
        paths = [photo.path for photo in photos]
        return model.describe(features, paths, Request(beam, readout, brief=brief))

    return _each_batch(batch, photos, max(1, SEARCH_ROWS // max(beam, 3)), model)


def attend_to_references(
    model: Captioner,
    photos: Sequence[Photo],
    cache: FeatureCache,
    readout: str,
    max_words: int | None = None,
) -> list[Attended]:
    """Teacher-forces each reference caption, and returns the attention before each word."""
    limit = max_words or model.settings.max_words

    def batch(photos: Sequence[Photo]) -> list[Attended]:
        words = [
            [model.vocabulary.split(text)[:limit] for text in photo.example.captions]
            for photo in photos
        ]
        tokens = pad(
            [[model.vocabulary.encode(caption, limit) for caption in image] for image in words]
        )
        features = torch.from_numpy(cache.read([photo.key for photo in photos]))
        with model.running():
            trace = model.decoder(features.to(model.encoder.device), tokens, find_readout(readout))
        alpha = trace.log_alpha[..., : features.shape[1]].exp()  # without a sentinel's share
        maps = alpha.unflatten(-1, model.encoder.shape[:2]).cpu().numpy()
        return [
            Attended(photo.example.id, caption, maps[b, n, : len(caption)], model.encoder.boxes)
            for b, photo in enumerate(photos)
            for n, caption in enumerate(words[b])
        ]

    return _each_batch(batch, photos, 32, model)


def losses_under_uniform(
    model: Captioner, photos: Sequence[Photo], captions: Sequence[Caption], cache: FeatureCache
) -> list[np.ndarray]:
    """The log-probability that each word loses when attention is uniform at every step."""
    cells = model.encoder.shape[0] * model.encoder.shape[1]
    uniform = _Uniform(cells, find_readout(captions[0].readout).mixes_words)

    def batch(pairs: Sequence[tuple[Photo, Caption]]) -> list[np.ndarray]:
        tokens = pad([[model.vocabulary.ids(c.words)] for _, c in pairs])
        features = torch.from_numpy(cache.read([photo.key for photo, _ in pairs]))
        with model.running():
            trace = model.decoder(features.to(model.encoder.device), tokens, uniform)
        rows = zip(pairs, trace.log_prob[:, 0].cpu().numpy(), strict=True)
        return [c.word_log_probs - row[: len(c.words)] for (_, c), row in rows]

    return _each_batch(batch, list(zip(photos, captions, strict=True)), 128, model)


@dataclass(frozen=True)
class _Uniform(Readout):
    """A read-out that weights all cells equally. A sentinel keeps its own share."""

    cells: int
    mixes_words: bool

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        weights = log_alpha.exp()
        weights[..., : self.cells] = weights[..., : self.cells].mean(-1, keepdim=True)
        return Pick.mixture(weights)


def _each_batch(
    work: Callable[[Sequence[Item]], list[T]], photos: Sequence[Item], size: int, model: Captioner
) -> list[T]:
    """Applies `work` to batches of `size` photographs, and returns the results in order.

    Each batch goes whole to one rank and has its own seed, so the results do not depend on the
    number of ranks.
    """
    done = {}
    for number, chunk in progress(
        distributed.share(list(enumerate(in_chunks(photos, size)))), "Decoding", "batch"
    ):
        with devices.seeded(model.settings.seed * 2**20 + number, model.encoder.device):
            done[number] = work(chunk)
    for part in distributed.gather(done):
        done |= part
    return [result for number in sorted(done) for result in done[number]]

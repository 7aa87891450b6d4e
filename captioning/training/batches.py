"""Batches of features and captions. Each depends only on the seed, the step and the rank."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from captioning.config.settings import Settings
from captioning.data.dataset import ImageId
from captioning.data.screening import Photo
from captioning.data.vocabulary import END, PAD, Vocabulary
from captioning.encoders.cache import FeatureCache
from captioning.model.teacher_forcing import pad
from captioning.system import distributed
from captioning.system.errors import CaptioningError
from captioning.system.process import in_chunks, prefetch
from captioning.system.transfers import pinned, to_device


class Batch(NamedTuple):
    """B images with up to N captions each. Under torchrun, these are one rank's share of a step."""

    features: Tensor  # (B, L, D) in half precision, on the model's device
    tokens: Tensor  # (B, N, T) on the CPU, with end tokens, and padded with zeros
    token_count: int  # the real tokens, on all ranks together
    ids: Sequence[ImageId] = ()  # the B images' ids


class Batches:
    """The shuffled batches of one split."""

    def __init__(
        self,
        photos: Sequence[Photo],
        cache: FeatureCache,
        vocabulary: Vocabulary,
        settings: Settings,
        device: torch.device,
    ) -> None:
        self.cache, self.settings, self.device = cache, settings, device
        self.keys = [photo.key for photo in photos]
        self.ids = [photo.example.id for photo in photos]
        self.captions = [
            [
                vocabulary.encode(vocabulary.split(text), settings.max_words)
                for text in photo.example.captions
            ]
            for photo in photos
        ]
        self.cut = sum(caption[-1] != END for image in self.captions for caption in image)
        self.per_epoch = math.ceil(len(photos) / settings.batch_size)
        if len(photos) // self.per_epoch < distributed.size():
            raise CaptioningError(
                f"A batch has too few images for {distributed.size()} processes. --batch-size "
                "counts the images of all processes together: raise it."
            )
        self._resident: Tensor | None = None

    def log_frequencies(self, words: int) -> Tensor:
        """Returns each token's log-frequency in these captions, with add-one smoothing."""
        tokens = (token for image in self.captions for caption in image for token in caption)
        counts = np.bincount(np.fromiter(tokens, np.int32), minlength=words) + 1
        return torch.from_numpy(np.log(counts / counts.sum()))

    def rest_of_epoch(self, step: int) -> Iterator[Batch]:
        """Yields the batches from `step` to the end of its epoch. A thread prepares them."""
        self._keep_on_gpu()
        epoch, first = divmod(step, self.per_epoch)
        order = np.random.default_rng([self.settings.seed, 0, epoch]).permutation(len(self.keys))
        groups = enumerate(np.array_split(order, self.per_epoch)[first:], step)
        for batch in prefetch(lambda group: self._make(*group), groups, 1):
            features = to_device(batch.features, self.device)
            if self._resident is not None:
                features = self._resident[features]
            yield batch._replace(features=features)

    def first(self, count: int) -> Batch:
        """Returns a batch of the first `count` images, which is the same on every rank."""
        tokens = pad([image[: self.settings.captions_per_image] for image in self.captions[:count]])
        features = torch.from_numpy(self.cache.read(self.keys[:count])).to(self.device)
        return Batch(features, tokens, int((tokens != PAD).sum()), self.ids[:count])

    def _make(self, step: int, images: np.ndarray) -> Batch:
        """Makes a batch on the CPU. If the features are kept on the GPU, it holds their indices."""
        rng = np.random.default_rng([self.settings.seed, 1, step])
        drawn = {}
        for image in images.tolist():
            picks = rng.permutation(len(self.captions[image]))[: self.settings.captions_per_image]
            drawn[image] = sorted((self.captions[image][n] for n in picks), key=len, reverse=True)
        own = distributed.share(sorted(drawn, key=lambda image: -len(drawn[image][0])))
        if self._resident is None:
            features = torch.from_numpy(self.cache.read([self.keys[image] for image in own]))
        else:
            features = torch.tensor(own)
        tokens = pad([drawn[image] for image in own])
        count = sum(len(caption) for image in drawn.values() for caption in image)
        return Batch(
            pinned(features, self.device), tokens, count, [self.ids[image] for image in own]
        )

    def _keep_on_gpu(self) -> None:
        """Move all features to the GPU, if they fit in half of its free memory."""
        if self.device.type != "cuda" or self._resident is not None:
            return
        one = self.cache.read(self.keys[:1])[0]
        if one.nbytes * len(self.keys) < torch.cuda.mem_get_info(self.device)[0] / 2:
            self._resident = torch.empty(
                len(self.keys), *one.shape, dtype=torch.half, device=self.device
            )
            for keys, rows in zip(
                in_chunks(self.keys, 256), self._resident.split(256), strict=True
            ):
                rows.copy_(torch.from_numpy(self.cache.read(keys)))

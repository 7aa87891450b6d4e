"""Training batches, as a function of the seed, the step and the rank."""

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
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.system.process import in_chunks, prefetch


class Batch(NamedTuple):
    features: Tensor  # (B, L, D), this rank's images
    tokens: Tensor  # (B, N, T), on the CPU
    token_count: int  # on all ranks together
    ids: Sequence[ImageId] = ()  # of this rank's images


class Batches:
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
        if cut := sum(caption[-1] != END for image in self.captions for caption in image):
            log.info("Training captions cut at --max-words %d: %d.", settings.max_words, cut)
        self.per_epoch = math.ceil(len(photos) / settings.batch_size)
        if len(photos) // self.per_epoch < distributed.size():
            raise CaptioningError(
                f"A batch has too few images for {distributed.size()} processes. --batch-size "
                "counts the images of all processes together: raise it."
            )
        self._resident: Tensor | None = None

    def log_frequencies(self, words: int) -> Tensor:
        """Of each of the vocabulary's tokens in the training captions, with one added to each."""
        tokens = (token for image in self.captions for caption in image for token in caption)
        counts = np.bincount(np.fromiter(tokens, np.int32), minlength=words) + 1
        return torch.from_numpy(np.log(counts / counts.sum()))

    def rest_of_epoch(self, step: int) -> Iterator[Batch]:
        """The batches from `step` to the end of its epoch, each made ahead of its use."""
        self._keep_on_gpu()
        epoch, first = divmod(step, self.per_epoch)
        order = np.random.default_rng([self.settings.seed, 0, epoch]).permutation(len(self.keys))
        groups = enumerate(np.array_split(order, self.per_epoch)[first:], step)
        for batch in prefetch(lambda group: self._make(*group), groups, 1):
            pinned = self.device.type == "cuda"  # from other memory, only a waiting copy is safe
            features = batch.features.to(self.device, non_blocking=pinned)
            if self._resident is not None:
                features = self._resident[features]
            yield batch._replace(features=features)

    def first(self, count: int) -> Batch:
        """The first images with their captions, whatever the step and the rank."""
        tokens = pad([image[: self.settings.captions_per_image] for image in self.captions[:count]])
        features = torch.from_numpy(self.cache.read(self.keys[:count])).to(self.device)
        return Batch(features, tokens, int((tokens != PAD).sum()), self.ids[:count])

    def _make(self, step: int, images: np.ndarray) -> Batch:
        """On the CPU. Where the features are on the GPU, it has their rows in their place."""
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
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # this thread would otherwise use GPU 0
                features = features.pin_memory()
        count = sum(len(caption) for image in drawn.values() for caption in image)
        return Batch(features, tokens, count, [self.ids[image] for image in own])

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

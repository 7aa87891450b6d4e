"""The feature cache: each picture is encoded once, for all runs.

A folder per encoder holds shards. A shard is an array, `NAME.npy`, and the list of its pictures'
content hashes, `NAME.json`. The list is written last, so a shard without one does not count.
"""

import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from captioning.data.images import load_pixels
from captioning.system import distributed, files
from captioning.system.console import log, progress
from captioning.system.process import in_chunks, prefetch

PREPROCESSING = 1  # raise this whenever `load_pixels` starts to give other pixels
SHARD_IMAGES = 256


class Encodes(Protocol):
    size: int
    batch_size: int
    shape: tuple[int, int, int]

    @property
    def cache_names(self) -> list[str]: ...

    def __call__(self, pixels: np.ndarray) -> np.ndarray: ...


class FeatureCache:
    def __init__(self, root: Path, encoder: Encodes) -> None:
        self._folders = [root / "features" / f"{n}-v{PREPROCESSING}" for n in encoder.cache_names]
        self.folder = self._folders[0]
        self.encoder = encoder
        self._places: dict[str, tuple[Path, int]] = {}
        # Each map holds a file descriptor, and macOS allows 256 of those.
        self._map = functools.lru_cache(128)(functools.partial(np.load, mmap_mode="r"))
        self._scan()

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def read(self, keys: Sequence[str]) -> np.ndarray:
        """(B, L, D), in half precision."""
        places = [self._places[key] for key in keys]
        grids = np.stack([self._map(shard)[row] for shard, row in places])
        return grids.reshape(len(keys), -1, grids.shape[-1])

    def fill(self, pictures: Mapping[str, Path]) -> None:
        """Encode those of `pictures`, by content hash, that are new."""
        if missing := sum(key not in self for key in pictures):
            size = missing * math.prod(self.encoder.shape) * 2
            files.require_space(self.folder, size, f"The features of {missing:,} images")
            log.info("Encoding %s images, once, into %s", f"{missing:,}", self.folder)
        # The second round has work only on machines that do not share the cache's disk.
        for share in (distributed.share, distributed.local_share):
            self._encode({key: pictures[key] for key in share(list(pictures)) if key not in self})
            distributed.barrier()
            self._scan()

    def _encode(self, pictures: Mapping[str, Path]) -> None:
        def decode(keys: Sequence[str]) -> np.ndarray:
            return np.stack([load_pixels(pictures[key], self.encoder.size) for key in keys])

        with progress(pictures, "Encoding", "image") as bar:
            for keys in in_chunks(list(pictures), SHARD_IMAGES):
                grids = []
                for pixels in prefetch(decode, in_chunks(keys, self.encoder.batch_size), threads=4):
                    grids.append(self.encoder(pixels))
                    bar.update(len(pixels))
                shard = self.folder / hashlib.sha256("".join(keys).encode()).hexdigest()[:32]
                with files.atomic(shard.with_suffix(".npy")) as temporary:
                    np.save(temporary, np.concatenate(grids))
                files.write_json(shard.with_suffix(".json"), keys)

    def _scan(self) -> None:
        """The encoder's own folder wins, so that a resumed run reads what it read before."""
        indexes = (i for folder in self._folders[::-1] for i in sorted(folder.glob("[!.]*.json")))
        for index in indexes:
            shard = index.with_suffix(".npy")
            try:
                self._map(shard)
                keys = json.loads(index.read_bytes())
            except (OSError, ValueError, EOFError):
                continue  # damaged or partly deleted: its pictures count as new
            self._places.update((key, (shard, row)) for row, key in enumerate(keys))

"""The feature cache: each picture is encoded once, for all runs.

Each encoder has a folder of shards. A shard is an array, `NAME.npy`, and the list of its pictures'
content hashes, `NAME.json`. The list is written last, so a shard without one does not count.
NAME ends with a checksum of the array, and a shard that fails it is encoded again.

What is in the cache must never change a result. So a folder holds only features that were computed
in one way: with one precision, one batch size and one kind of rounding.
"""

import contextlib
import hashlib
import itertools
import json
import math
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from captioning.data.images import load_pixels
from captioning.encoders.encoder import Encoder
from captioning.system import distributed, files
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError
from captioning.system.process import in_chunks, prefetch, reading_threads

PREPROCESSING = 1  # raise this whenever `load_pixels` starts to give other pixels
SHARD_IMAGES = 256
SHARD_SECONDS = 5  # of encoding, which is the most that a killed process loses


def _checksum(array: np.ndarray) -> str:
    return f"{zlib.crc32(array.data):08x}"


def _folder_for(root: Path, encoder: Encoder) -> Path:
    """The folder whose features are exactly those that `encoder` would compute.

    The first to use an encoder's folder records its `arithmetic`. Any that computes differently,
    such as another kind of GPU with the same disk, gets a folder of its own.
    """
    name = f"{encoder.cache_name}-v{PREPROCESSING}"
    record = root / "arithmetic" / f"{name}.txt"
    if not record.exists():
        with contextlib.suppress(OSError), FileLock(f"{record}.lock"):  # it may be read-only
            if not record.exists():
                files.write_text(record, encoder.arithmetic)
    if record.exists() and record.read_bytes() != encoder.arithmetic.encode():
        name += f"-{encoder.arithmetic}"
    return root / "features" / name


class FeatureCache:
    """One encoder's features on disk, by the content hash of each picture's file."""

    def __init__(self, root: Path, encoder: Encoder) -> None:
        self.folder = _folder_for(root, encoder)
        self.encoder = encoder
        self._root, self._arithmetic = root, encoder.arithmetic
        self._wanted: dict[str, Path] = {}  # all that `fill` has been given
        self._places: dict[str, tuple[Path, int]] = {}  # a shard, and a position in its file
        self._shards: dict[Path, dict[str, tuple[Path, int]]] = {}
        self._intact: set[Path] = set()
        self._row_bytes = 2 * math.prod(encoder.shape)
        self._scan()

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def read(self, keys: Sequence[str]) -> np.ndarray:
        """The features of these pictures, (B, L, D), in half precision."""
        grids = np.empty((len(keys), *self.encoder.shape), np.float16)
        for grid, key in zip(grids, keys, strict=True):
            shard, position = self._places[key]
            with shard.open("rb") as file:
                file.seek(position)
                if file.readinto(grid.data) != self._row_bytes:
                    raise CaptioningError(f"{shard} was cut short just now. Run the command again.")
        return grids.reshape(len(keys), -1, grids.shape[-1])

    def fill(self, pictures: Mapping[str, Path]) -> None:
        """Encodes those of `pictures`, paths by content hash, that are not yet safely cached."""
        self._wanted |= pictures
        self._drop_damaged(pictures)
        distributed.barrier()
        missing = sum(key not in self for key in pictures)
        if missing:
            size = missing * self._row_bytes
            files.require_space(self.folder, size, f"The features of {missing:,} images")
            count, disk = f"{missing:,}", files.format_bytes(size)
            log.info("Encoding %s images, once. They need %s in %s", count, disk, self.folder)
        # The second round has work only on machines that do not share the cache's disk.
        for share in (distributed.share, distributed.local_share):
            self._encode({key: pictures[key] for key in share(list(pictures)) if key not in self})
            distributed.barrier()
            self._drop_damaged(pictures)
        self._encode_the_rest()

    def _encode_the_rest(self) -> None:
        """Encodes what is still missing, because this process computes unlike the other ranks.

        If the GPU's memory ran out and the encoder halved its batch, it starts again in the folder
        for that batch size.
        """
        while True:
            missing = {key: path for key, path in self._wanted.items() if key not in self}
            if missing:
                self._encode(missing)
                self._scan()
            if self._arithmetic == self.encoder.arithmetic:
                return
            self._arithmetic = self.encoder.arithmetic
            self.folder = _folder_for(self._root, self.encoder)
            self._drop_damaged(self._wanted)

    def _encode(self, pictures: Mapping[str, Path]) -> None:
        """Encodes `pictures`, and saves a shard every few seconds and when interrupted."""

        def decode(keys: Sequence[str]) -> np.ndarray:
            return np.stack([load_pixels(pictures[key], self.encoder.size) for key in keys])

        batches = in_chunks(list(pictures), self.encoder.batch_size)
        waiting: dict[str, np.ndarray] = {}
        saved = time.monotonic()
        try:
            with progress(pictures, "Encoding", "image") as bar:
                decoded = prefetch(decode, batches, reading_threads())
                for keys, pixels in zip(batches, decoded, strict=True):
                    grids = self.encoder.encode(pixels)
                    if self.encoder.arithmetic != self._arithmetic:
                        break  # these belong in another folder
                    waiting.update(zip(keys, grids, strict=True))
                    bar.update(len(keys))
                    if len(waiting) >= SHARD_IMAGES or time.monotonic() > saved + SHARD_SECONDS:
                        self._save(waiting)
                        waiting, saved = {}, time.monotonic()
        finally:
            if waiting:
                self._save(waiting)

    def _save(self, grids: Mapping[str, np.ndarray]) -> None:
        array = np.array(list(grids.values()), np.float16)
        name = hashlib.sha256("".join(grids).encode()).hexdigest()[:32]
        shard = self.folder / f"{name}-{_checksum(array)}.npy"
        with files.atomic(shard) as temporary:
            np.save(temporary, array)
        files.write_json(shard.with_suffix(".json"), list(grids))
        self._intact.add(shard)

    def _drop_damaged(self, keys: Iterable[str]) -> None:
        """Verifies the checksum of each shard that holds one of `keys`, and forgets bad ones."""
        self._scan()
        while True:  # a picture of a damaged shard may be in another shard too
            shards = {self._places[key][0] for key in keys if key in self} - self._intact
            if not shards:
                return
            for shard in shards:
                if shard.stem.endswith(_checksum(np.load(shard, mmap_mode="r"))):
                    self._intact.add(shard)
                else:
                    log.warning("%s is damaged, so its images are encoded again.", shard)
                    shard.with_suffix(".json").unlink(missing_ok=True)
                    del self._shards[shard]
            self._scan()

    def _scan(self) -> None:
        """Finds where each picture is, also in shards that other processes have added."""
        self._places = {}
        for index in sorted(self.folder.glob("[!.]*.json")):
            shard = index.with_suffix(".npy")
            if shard not in self._shards:
                try:
                    array, keys = np.load(shard, mmap_mode="r"), json.loads(index.read_bytes())
                except (OSError, ValueError, EOFError):
                    continue  # cut short or partly deleted: its pictures count as new
                if array.nbytes != len(keys) * self._row_bytes:
                    continue
                positions = itertools.count(array.offset, self._row_bytes)
                self._shards[shard] = {key: (shard, next(positions)) for key in keys}
            self._places |= self._shards[shard]

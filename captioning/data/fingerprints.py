"""Short summaries of a photograph that barely change when it is saved again or resized.

The *sketch* is 64 sums, each over a few scattered cells of a coarse grid, with random signs. A
change in one place moves one sum, so the sketch notices a small object, yet no picture can be
seen in it. The *perceptual hash* (pHash) is 256 bits and the mean colour of each quarter. It sees
only the layout, and is what `--copy-rule hash` and the model files trained under it go by.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import imagehash
import numpy as np
from PIL import Image

from captioning.data.images import load_image

SKETCH_LENGTH = 64
BRIGHTNESS_SUMS = 48  # the other sums are of colour
HASH_BYTES, FINGERPRINT_BYTES = 32, 44  # the hash alone, and with the quarters' colours
# The hashes and colours of duplicates, down to a third of the size, differ by no more than this.
MOST_BITS, MOST_LEVELS = 24, 8


def channels(
    picture: Image.Image, size: tuple[int, int], colour_size: tuple[int, int]
) -> np.ndarray:
    """The brightness at `size`, then the two colour channels at `colour_size`, as one vector.

    Colour gets a coarser grid because JPEG and WebP keep less of it.
    """
    brightness, *colours = picture.convert("YCbCr").split()
    planes = [brightness.resize(size, Image.Resampling.BILINEAR)]
    planes += [colour.resize(colour_size, Image.Resampling.BILINEAR) for colour in colours]
    return np.concatenate([np.asarray(plane).ravel() for plane in planes])


def sketch(path: Path) -> bytes:
    """The photograph's sketch, as 16-bit integers. Model files store it, so it must not change."""
    cells = channels(load_image(path, 512), (16, 16), (4, 4)).astype(int) - 128
    noise = np.frombuffer(hashlib.shake_128(b"sketch").digest(2 * len(cells)), "<u2")
    signed = np.where(noise % 2, cells, -cells)
    brightness, colour = np.split(signed, [16 * 16])
    sums = [
        [part.sum() for part in np.array_split(values[order.argsort(kind="stable")], count)]
        for values, order, count in (
            (brightness, noise[: 16 * 16], BRIGHTNESS_SUMS),
            (colour, noise[16 * 16 :], SKETCH_LENGTH - BRIGHTNESS_SUMS),
        )
    ]
    return np.concatenate(sums).astype("<i2").tobytes()


def sketch_rows(sketches: Sequence[bytes]) -> np.ndarray:
    """The sketches as an array (n, SKETCH_LENGTH)."""
    return np.frombuffer(bytearray().join(sketches), "<i2").reshape(-1, SKETCH_LENGTH)


def fingerprint(path: Path) -> bytes:
    """The photograph's perceptual hash, followed by the mean colour of each quarter."""
    picture = load_image(path, 64)
    bits = imagehash.phash(picture, hash_size=16).hash
    return np.packbits(bits).tobytes() + picture.resize((2, 2), Image.Resampling.BOX).tobytes()


def fingerprint_rows(fingerprints: Sequence[bytes]) -> np.ndarray:
    """The fingerprints as an array (n, FINGERPRINT_BYTES)."""
    return np.frombuffer(bytearray().join(fingerprints), np.uint8).reshape(-1, FINGERPRINT_BYTES)


def fingerprints_match(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether each row of `first` is close enough to that of `second` to be its duplicate."""
    bits = np.unpackbits((first ^ second)[:, :HASH_BYTES], axis=1).sum(1)
    levels = abs(first[:, HASH_BYTES:].astype(int) - second[:, HASH_BYTES:]).max(1)
    return (bits <= MOST_BITS) & (levels <= MOST_LEVELS)


def groups_by_hash(fingerprints: Sequence[bytes]) -> list[int]:
    """A group number for each fingerprint, shared by all that a chain of matches connects.

    This is `--copy-rule hash`. Only pairs whose hashes agree in one of 16 bands are compared.
    """
    if not fingerprints:
        return []
    from scipy import sparse  # slow to import, and reading annotations alone does not need it
    from scipy.sparse.csgraph import connected_components

    rows = fingerprint_rows(sorted(set(fingerprints)))
    columns = rows[:, :HASH_BYTES].copy().view(np.uint16) + np.arange(16) * 2**16
    owners = np.repeat(np.arange(len(rows)), 16)
    bands = sparse.csr_array((np.ones(columns.size), (owners, columns.ravel())), (len(rows), 2**20))
    by_band, pairs = bands.T.tocsr(), [np.zeros((2, 0), int)]
    for start in range(0, len(rows), 256):
        candidates = np.stack((bands[start : start + 256] @ by_band).nonzero())
        candidates[0] += start
        pairs.append(candidates[:, fingerprints_match(*rows[candidates])])
    edges = np.concatenate(pairs, axis=1)
    graph = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), (len(rows), len(rows)))
    groups = dict(zip(map(bytes, rows), connected_components(graph, False)[1], strict=True))
    return [int(groups[own]) for own in fingerprints]

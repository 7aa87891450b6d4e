"""Telling that two files hold one photograph, though it was saved again or resized.

A fingerprint is a perceptual hash of 256 bits (pHash), which sees no colour, and then the mean
colour of each quarter. No picture can be seen in it. A crop or a mirror image is not a copy.
"""

from collections.abc import Sequence

import imagehash
import numpy as np
from PIL import Image

SIDE = 64  # pixels that the hash is taken from
HASH_BYTES, BYTES = 32, 44
# Copies down to a third of the size stay within these. Distinct photographs of COCO and Flickr8k,
# and distinct scenes, are further apart in one or the other.
MOST_BITS, MOST_LEVELS = 24, 8


def fingerprint(picture: Image.Image) -> bytes:
    bits = imagehash.phash(picture, hash_size=16).hash
    return np.packbits(bits).tobytes() + picture.resize((2, 2), Image.Resampling.BOX).tobytes()


def as_rows(fingerprints: Sequence[bytes]) -> np.ndarray:
    """(n, BYTES), without repeats, as a model file keeps them."""
    return np.unique(np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, BYTES), axis=0)


def copy_groups(fingerprints: Sequence[bytes]) -> list[int]:
    """A number for each, which it shares with its copies.

    Only pairs whose hashes agree in one of 16 bands are compared, so the time is about linear.
    """
    if not fingerprints:
        return []
    from scipy import sparse  # slow to import, and reading annotations alone does not need it
    from scipy.sparse.csgraph import connected_components

    rows = as_rows(fingerprints)
    columns = rows[:, :HASH_BYTES].copy().view(np.uint16) + np.arange(16) * 2**16
    owners = np.repeat(np.arange(len(rows)), 16)
    bands = sparse.csr_array((np.ones(columns.size), (owners, columns.ravel())), (len(rows), 2**20))
    by_band, pairs = bands.T.tocsr(), [np.zeros((2, 0), int)]
    for start in range(0, len(rows), 256):
        candidates = np.stack((bands[start : start + 256] @ by_band).nonzero())
        candidates[0] += start
        first, second = rows[candidates]
        bits = np.unpackbits((first ^ second)[:, :HASH_BYTES], axis=1).sum(1)
        levels = abs(first[:, HASH_BYTES:].astype(int) - second[:, HASH_BYTES:]).max(1)
        pairs.append(candidates[:, (bits <= MOST_BITS) & (levels <= MOST_LEVELS)])
    edges = np.concatenate(pairs, axis=1)
    graph = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), (len(rows), len(rows)))
    groups = dict(zip(map(bytes, rows), connected_components(graph, False)[1], strict=True))
    return [int(groups[own]) for own in fingerprints]

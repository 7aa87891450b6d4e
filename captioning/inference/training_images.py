"""Recognising duplicates of a model's training images from the summaries in its file.

A model file holds no pictures, so a match cannot be confirmed pixel by pixel. It is believed only
if it stands out. Real duplicates come in twos and threes, whereas an invoice or a frame from a
fixed camera resembles dozens of others about equally. In such a crowd a match proves nothing, and
the photograph counts as new. Where the training files are still at hand, their pixels decide.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from captioning.data import copies, fingerprints, neighbours
from captioning.data.screening import Photo, distinct_files

CROWD = 5  # different pictures that resemble each other, beyond which a match is not believed
LEAF = 2048  # pictures in a leaf of the search trees; a smaller one would miss more duplicates
SKETCH_LEVELS = 10  # the most by which any sum of a duplicate's sketch differs
# The squared distances within which two pictures resemble each other, as members of a crowd do.
SIMILAR_SKETCH, SIMILAR_HASH = 8**2 * fingerprints.SKETCH_LENGTH, 3 * fingerprints.MOST_BITS


class Evidence(NamedTuple):
    """What one kind of summary says about some photographs."""

    resembling: np.ndarray  # whether each resembles any training image
    matches: list[tuple[int, bytes]]  # a photograph's place, and a summary that it clearly matches


def find_duplicates(
    photos: Sequence[Photo],
    originals: Iterable[Photo],
    sketches: Collection[bytes],
    hashes: Collection[bytes],
) -> list[bool]:
    """Whether each of `photos` is a duplicate of a training image.

    `sketches` and `hashes` are those in the model's file. `originals` are the training images
    whose files are at hand. They are read only if some photograph resembles a training image.
    """
    stored = sorted(sketches)
    rows = fingerprints.sketch_rows([*(photo.sketch for photo in photos), *stored])
    by_sketch = _evidence(stored, rows, SIMILAR_SKETCH, rows, _sketches_match)

    stored = sorted(hashes)
    rows = fingerprints.fingerprint_rows([*(photo.fingerprint for photo in photos), *stored])
    bits = np.unpackbits(rows[:, : fingerprints.HASH_BYTES], axis=1)
    by_hash = _evidence(stored, bits, SIMILAR_HASH, rows, fingerprints.fingerprints_match)

    found = np.zeros(len(photos), bool)
    suspects = np.flatnonzero(by_sketch.resembling | by_hash.resembling).tolist()
    at_hand = distinct_files(list(originals)) if suspects else []
    if at_hand:
        every = [*at_hand, *(photos[number] for number in suspects)]
        paths, own_sketches = [photo.path for photo in every], [photo.sketch for photo in every]
        groups = copies.duplicate_groups(paths, own_sketches, given=len(at_hand))
        found[suspects] = np.array(groups[len(at_hand) :]) < len(at_hand)
    compared = {summary for photo in at_hand for summary in (photo.sketch, photo.fingerprint)}
    for number, summary in by_sketch.matches + by_hash.matches:
        found[number] |= summary not in compared
    return found.tolist()


def _sketches_match(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return abs(first - second).max(1) <= SKETCH_LEVELS


def _evidence(
    stored: Sequence[bytes],
    vectors: np.ndarray,
    similar: int,
    summaries: np.ndarray,
    match: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Evidence:
    """Compares some photographs with the training images whose summaries are `stored`.

    `vectors` and `summaries` have a row for each photograph and then for each training image.
    Two pictures resemble each other if their `vectors` are within the squared distance `similar`.
    `match` then judges the pair by its `summaries`.
    """
    count = len(vectors) - len(stored)
    # For each photograph, the most training images, and photographs, that resemble it in a leaf.
    trained, peers = np.zeros(count, int), np.zeros(count, int)
    pairs: set[tuple[int, int]] = set()
    for leaf in neighbours.leaves(vectors, LEAF) if count and stored else ():
        own = leaf[leaf < count]
        near = neighbours.squared_distances(vectors[own], vectors[leaf]) <= similar
        trained[own] = np.maximum(trained[own], near[:, len(own) :].sum(1))
        peers[own] = np.maximum(peers[own], near[:, : len(own)].sum(1))
        first, second = np.nonzero(near & (leaf >= count) & (trained[own] <= CROWD)[:, None])
        first, second = own[first], leaf[second]
        matching = match(summaries[first], summaries[second])
        pairs.update(zip(first[matching], second[matching] - count, strict=True))
    stands_out = (trained <= CROWD) & (peers <= 2 * CROWD)
    return Evidence(trained > 0, [(n, stored[row]) for n, row in pairs if stands_out[n]])

"""Finding duplicates: files that hold one photograph, though it was saved again or resized.

There are three steps, and each looks closer at fewer pictures:

1. Sketches pick out the *suspects*, which resemble some other picture at all.
2. Thumbnails give each suspect the few others that it resembles most.
3. Those pairs are compared pixel by pixel, finely enough to see a word or a small object.

Each group has one *original*, its largest picture, and every other member has been compared with
that original itself. So a series of small changes, as in a video, is not chained into one group.
A crop or a mirror image is not a duplicate.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from captioning.data import fingerprints, neighbours
from captioning.data.images import load_image
from captioning.system.console import progress
from captioning.system.process import prefetch

VERSION = 3  # of the cached groups; raise it whenever this file starts to give other answers
SKETCH_LEAF = 128  # sketches that are compared with each other, in a leaf of a search tree
# Among look-alikes, any one tree often separates a duplicate from its original, so many are used.
LEAF, TREES = 32, 24
CANDIDATES = 2  # originals whose pixels a picture is compared with, of its own size and of others
FULL_SIZE = 2**16  # asks `load_image` for every pixel
# All differences are in levels, of 255.
SUSPECT_DISTANCE = 12  # the root mean square difference of two sketches
THUMBNAIL_DIFFERENCE = 80  # in any one cell; beyond it, the pixels need no comparing
# For each comparison: the pixels of the smaller picture along a cell's side, and the most by
# which any cell may differ. Fine cells show text, and coarse ones show faint or coloured things.
BRIGHTNESS_LIMITS = ((3, 22), (8, 11))
COLOUR_LIMITS = ((8, 16),)
PALETTE_SLACK = 3  # the limits are multiplied by it if one picture was reduced to a palette
MOST_CELLS = 512  # along the longer side, at the finest comparison


class Suspect(NamedTuple):
    number: int  # its place among the pictures given
    pixels: int
    file_size: int
    thumbnail: np.ndarray


def duplicate_groups(paths: Sequence[Path], sketches: Sequence[bytes], given: int = 0) -> list[int]:
    """For each picture, the place in `paths` of its group's original, which may be itself.

    With `given`, the originals are the first so many pictures, and only their duplicates are
    looked for.
    """

    def as_suspect(number: int) -> Suspect:
        picture = load_image(paths[number], FULL_SIZE)
        thumbnail = fingerprints.channels(picture, (64, 64), (16, 16))
        pixels, file_size = picture.width * picture.height, paths[number].stat().st_size
        return Suspect(number, pixels, file_size, thumbnail)

    @functools.lru_cache(maxsize=2)  # the picture in hand, and a candidate
    def picture(number: int) -> Image.Image:
        return load_image(paths[number], FULL_SIZE)

    groups = list(range(len(paths)))
    numbers = _suspects(fingerprints.sketch_rows(sketches), given)
    if numbers:
        loaded = prefetch(as_suspect, numbers, 2)
        suspects = list(
            progress(loaded, "Reading similar photographs", "image", total=len(numbers))
        )
        # The best version comes first. A worse one is closest to its own original, but an original
        # may be closer to its look-alikes than to its worse versions.
        suspects.sort(key=lambda x: (x.number >= given, -x.pixels, -x.file_size))
        for duplicate, original in _matches(suspects, picture, given):
            groups[duplicate] = original
    return groups


def _suspects(sketches: np.ndarray, given: int) -> list[int]:
    """The rows that are close to another. With `given`, just one of the two must be an original."""
    close = np.zeros(len(sketches), bool)
    limit = SUSPECT_DISTANCE**2 * fingerprints.SKETCH_LENGTH
    for leaf in neighbours.leaves(sketches, SKETCH_LEAF):
        kinds = leaf < given if given else leaf
        near = neighbours.squared_distances(sketches[leaf], sketches[leaf]) <= limit
        close[leaf] |= (near & (kinds[:, None] != kinds)).any(1)
    return np.flatnonzero(close).tolist()


def _matches(
    suspects: Sequence[Suspect], picture: Callable[[int], Image.Image], given: int
) -> Iterator[tuple[int, int]]:
    """Yields the numbers of each duplicate and of its original, which is earlier in `suspects`."""
    thumbnails = np.stack([suspect.thumbnail for suspect in suspects])
    pixels = np.array([suspect.pixels for suspect in suspects])
    own_leaves: list[list[np.ndarray]] = [[] for _ in suspects]
    for leaf in neighbours.leaves(thumbnails, LEAF, TREES):
        for row in leaf:
            own_leaves[row].append(leaf)

    given_rows = sum(suspect.number < given for suspect in suspects)
    original_of = np.arange(len(suspects))
    for row, suspect in enumerate(progress(suspects, "Comparing similar photographs", "image")):
        if row < given_rows:
            continue
        near = np.concatenate(own_leaves[row])
        originals = np.unique(original_of[near[near < (given_rows if given else row)]])
        differences = thumbnails[originals].astype(np.int16) - suspect.thumbnail
        distances = np.einsum("nd,nd->n", differences, differences, dtype=np.int32)
        ranked = originals[distances.argsort(kind="stable")]
        # Resizing leaves the same traces on all look-alikes, so those of one size seem closest to
        # each other. Pictures of other sizes therefore get their own places as candidates.
        same_size = pixels[ranked] == suspect.pixels
        candidates = {*ranked[same_size][:CANDIDATES], *ranked[~same_size][:CANDIDATES]}
        for other in (other for other in ranked if other in candidates):
            worst = abs(thumbnails[other].astype(int) - suspect.thumbnail).max()
            pair = suspect.number, suspects[other].number
            if worst <= THUMBNAIL_DIFFERENCE and same_picture(*map(picture, pair)):
                original_of[row] = other
                yield pair
                break


def same_picture(first: Image.Image, second: Image.Image) -> bool:
    """Whether two pictures differ nowhere by more than resizing and compression would explain."""
    small, large = sorted((first, second), key=lambda picture: picture.width * picture.height)
    slack = PALETTE_SLACK if _lost_colours(small, large) or _lost_colours(large, small) else 1
    versions = _resized_versions(large, small.size)
    return any(_look_the_same(small, version, slack) for version in versions)


def _lost_colours(picture: Image.Image, other: Image.Image) -> bool:
    """Whether `picture` has a palette's few colours, as a GIF does, and `other` has far more."""
    colours = picture.getcolors(256)
    return colours is not None and len(colours) > 128 and other.getcolors(4096) is None


def _resized_versions(picture: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """The picture itself, and then at `size` as programs that do not antialias would make it."""
    yield picture
    if picture.size != size:
        for method in (Image.Resampling.BILINEAR, Image.Resampling.NEAREST):
            yield picture.transform(size, Image.Transform.EXTENT, (0, 0, *picture.size), method)


def _look_the_same(small: Image.Image, large: Image.Image, slack: int) -> bool:
    """Compares the worst cell, since an average would hide one changed word."""
    scale = max(1, max(small.size) / (BRIGHTNESS_LIMITS[0][0] * MOST_CELLS))
    limits = BRIGHTNESS_LIMITS, COLOUR_LIMITS, COLOUR_LIMITS
    planes = (picture.convert("YCbCr").split() for picture in (small, large))
    for own_limits, *pair in zip(limits, *planes, strict=True):
        for cell, limit in own_limits:
            size = [max(1, round(side / (cell * scale))) for side in small.size]
            first, second = (
                np.asarray(x.resize(size, Image.Resampling.BILINEAR), int) for x in pair
            )
            if abs(first - second).max() > slack * limit:
                return False
    return True

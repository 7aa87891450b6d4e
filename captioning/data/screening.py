"""Checking the photographs before any long work starts."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from captioning.data import download
from captioning.data.dataset import Dataset, Example, Skip
from captioning.data.images import UnreadableImage, load_image
from captioning.system import distributed
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError
from captioning.system.files import content_hash
from captioning.system.process import prefetch

MAX_BAD_SHARE = 0.25  # beyond it, something is wrong with the data as a whole


class Photo(NamedTuple):
    example: Example
    path: Path
    key: str  # the hash of its content


def inspect(examples: Sequence[Example], known: Container[str] = ()) -> list[Photo | Skip]:
    """Hash each photograph that was found, and decode it unless its hash is `known`."""

    def one(example: Example) -> Photo | Skip:
        assert example.path
        try:
            if (key := content_hash(example.path)) not in known:
                load_image(example.path, 32)
        except UnreadableImage as error:
            return Skip(example.name, error.reason)
        except OSError as error:
            return Skip(example.name, f"it cannot be read ({error.strerror})")
        return Photo(example, example.path, key)

    found = [example for example in examples if example.path]
    return list(
        progress(prefetch(one, found, 4), "Checking photographs", "image", total=len(found))
    )


def usable_photos(dataset: Dataset, splits: Sequence[str], known: Container[str]) -> list[Photo]:
    """The good photographs of some splits, fetched if need be. The others are named."""
    examples = [example for split in splits for example in dataset.split(split)]
    by_set: dict[Path, list[Example]] = defaultdict(list)
    for example in examples:
        by_set[example.added_from or dataset.origin].append(example)
    for origin, own in by_set.items():
        if urls := {e.path: e.url for e in distributed.local_share(own) if e.path and e.url}:
            download.fetch_images(urls, origin / f".images-{os.environ.get('LOCAL_RANK', 0)}.lock")
    distributed.barrier()

    shares = distributed.gather(inspect(distributed.share(examples), known))
    results = [result for share in shares for result in share]
    good = {result.example.id: result for result in results if isinstance(result, Photo)}
    bad = [result for result in results if isinstance(result, Skip)]
    lost = {example.name for example in examples if example.path is None}
    bad += [skip for skip in dataset.skipped if skip.item in lost]
    for origin, own in by_set.items():
        if len(names := [e.name for e in own if e.id not in good]) > MAX_BAD_SHARE * len(own):
            unusable = set(names)
            remedy = "name their folder with --images"
            if origin != dataset.origin:
                remedy = "put them, or a link to their folder, beside its annotations"
            raise CaptioningError(
                f"{len(names):,} of the {len(own):,} photographs of {origin} cannot be used:\n"
                f"{listed([skip for skip in bad if skip.item in unusable], 5)}\n"
                f"If they are elsewhere, {remedy}. `captioning data` lists them all."
            )
    photos, leaks = without_leaks(dataset, [good[e.id] for e in examples if e.id in good])
    if skipped := list(dict.fromkeys([*leaks, *bad, *dataset.skipped])):
        log.warning(
            "%d skipped; `captioning data` lists all:\n%s", len(skipped), listed(skipped, 10)
        )
    return photos


def without_leaks(dataset: Dataset, photos: list[Photo]) -> tuple[list[Photo], list[Skip]]:
    """A photograph that one data set holds out is left out of the others. Test comes before val."""
    if not any(example.added_from for example in dataset.examples):
        return photos, []
    keys = {photo.example.id: photo.key for photo in photos}
    held_out: dict[str, Example] = {}
    for example in dataset.split("test") + dataset.split("val"):
        if example.path:
            with contextlib.suppress(OSError):  # it is reported when its own split is read
                held_out.setdefault(keys.get(example.id) or content_hash(example.path), example)
    kept, leaks = [], []
    for photo in photos:
        owner = held_out.get(photo.key, photo.example)
        if owner.added_from == photo.example.added_from:
            kept.append(photo)
        else:
            reason = f"it is {owner.name}, a {owner.split} image of another data set"
            leaks.append(Skip(photo.example.name, reason))
    return kept, leaks


def listed(skipped: Sequence[Skip], limit: int) -> str:
    lines = [f"  {skip.item}: {skip.reason}" for skip in skipped[:limit]]
    if len(skipped) > limit:
        lines.append(f"  and {len(skipped) - limit:,} more")
    return "\n".join(lines)

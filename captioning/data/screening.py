"""Checking the photographs before any long work starts."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from captioning.config.settings import Source
from captioning.data import copies, download
from captioning.data.dataset import Dataset, Example, Skip
from captioning.data.images import UnreadableImage, load_image
from captioning.system import distributed, files
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError
from captioning.system.process import prefetch

MAX_BAD_SHARE = 0.25  # beyond it, something is wrong with the data as a whole


class Photo(NamedTuple):
    example: Example
    path: Path
    key: str  # the hash of its content
    fingerprint: bytes  # by which its copies are known
    learnt: bool = False  # whether the model was trained on it, so that it is not scored

    @property
    def references(self) -> list[str]:
        return [] if self.learnt else self.example.captions


def inspect(examples: Sequence[Example], source: Source) -> list[Photo | Skip]:
    """Hashes each photograph that was found, and decodes those that the cache has not met."""
    folder = files.cache_folder(source.cache) / "fingerprints"
    known, new = dict[str, str](), dict[str, str]()
    for file in folder.glob("[!.]*.json"):
        with contextlib.suppress(ValueError):  # a damaged file's photographs count as new
            known |= json.loads(file.read_bytes())

    def one(example: Example) -> Photo | Skip:
        assert example.path
        try:
            if (key := files.content_hash(example.path)) not in known:
                picture = load_image(example.path, copies.SIDE)
                known[key] = new[key] = copies.fingerprint(picture).hex()
        except UnreadableImage as error:
            return Skip(example.name, error.reason)
        except OSError as error:
            return Skip(example.name, f"it cannot be read ({error.strerror})")
        return Photo(example, example.path, key, bytes.fromhex(known[key]))

    found = [example for example in examples if example.path]
    bar = progress(prefetch(one, found, 4), "Checking photographs", "image", total=len(found))
    results = list(bar)
    if new:
        with contextlib.suppress(OSError):  # they can be made again
            files.write_json(folder / f"{min(new)}.json", new, indent=None)
    return results


def mark_copies(dataset: Dataset, source: Source) -> None:
    """Before splits are made, so that a photograph and its copies go to one."""
    photos = [x for x in inspect(dataset.examples, source) if isinstance(x, Photo)]
    groups = defaultdict(list)
    numbers = copies.copy_groups([photo.fingerprint for photo in photos])
    for photo, number in zip(photos, numbers, strict=True):
        groups[number].append(photo.example)
    repeated = [group for group in groups.values() if len(group) > 1]
    for group in repeated:
        first = min(str(example.id) for example in group)
        for example in group:
            example.original = first
    if repeated:
        log.info(
            "%d photographs have copies, such as %s and %s. Each stays in one split with them; "
            "--keep-copies takes them for different photographs.",
            *(len(repeated), repeated[0][0].name, repeated[0][1].name),
        )


def usable_photos(dataset: Dataset, splits: Sequence[str], source: Source) -> list[Photo]:
    """The good photographs of some splits, fetched if need be. The others are named."""
    examples = [example for split in splits for example in dataset.split(split)]
    by_set: dict[Path, list[Example]] = defaultdict(list)
    for example in examples:
        by_set[example.added_from or dataset.origin].append(example)
    for origin, own in by_set.items():
        if remote := [example for example in distributed.local_share(own) if example.url]:
            lock = origin / f".images-{os.environ.get('LOCAL_RANK', 0)}.lock"
            download.fetch_images(remote, lock)
    distributed.barrier()

    shares = distributed.gather(inspect(distributed.share(examples), source))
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
    photos = without_leaks(dataset, [good[e.id] for e in examples if e.id in good], source)
    if skipped := list(dict.fromkeys([*dataset.leaks, *bad, *dataset.skipped])):
        log.warning(
            "%d skipped; `captioning data` lists all:\n%s", len(skipped), listed(skipped, 10)
        )
    return photos


def without_leaks(dataset: Dataset, photos: list[Photo], source: Source) -> list[Photo]:
    """A photograph that is held out is left out of the other splits. Test comes before val.

    Under --keep-copies, only a file that another data set holds out is.
    """
    here = {photo.example.id for photo in photos}
    others = [e for e in dataset.split("test") + dataset.split("val") if e.id not in here]
    every = photos + [x for x in inspect(others, source) if isinstance(x, Photo)]
    groups: Sequence[object] = [photo.key for photo in every]
    if not source.keep_copies:
        groups = copies.copy_groups([photo.fingerprint for photo in every])
    held_out: dict[object, Example] = {}
    for split in ("test", "val"):
        for photo, group in zip(every, groups, strict=True):
            if photo.example.split == split:
                held_out.setdefault(group, photo.example)
    kept, dataset.leaks = [], []
    for photo, group in zip(photos, groups, strict=False):
        own, owner = photo.example, held_out.get(group, photo.example)
        if own.added_from == owner.added_from and (source.keep_copies or own.split == owner.split):
            kept.append(photo)
        else:
            dataset.leaks.append(
                Skip(own.name, f"it is a copy of {owner.name}, a {owner.split} image")
            )
    return kept


def listed(skipped: Sequence[Skip], limit: int) -> str:
    lines = [f"  {skip.item}: {skip.reason}" for skip in skipped[:limit]]
    if len(skipped) > limit:
        lines.append(f"  and {len(skipped) - limit:,} more")
    return "\n".join(lines)

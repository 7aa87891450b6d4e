"""Checking the photographs before any long work starts: can each be read, and is it a duplicate?"""

import contextlib
import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from captioning.config.settings import Source
from captioning.data import copies, download, fingerprints
from captioning.data.dataset import Dataset, Example, Skip
from captioning.data.images import UnreadableImage
from captioning.system import distributed, files
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError
from captioning.system.process import prefetch, reading_threads

MAX_BAD_SHARE = 0.25  # if more photographs than this are lost, the data as a whole is at fault
FEW_DUPLICATES = 4  # losing this many never stops a run, however small the split is


class Photo(NamedTuple):
    """An example whose photograph has been read."""

    example: Example
    path: Path
    key: str  # the hash of the file's bytes
    fingerprint: bytes  # this and the sketch summarise the picture; see fingerprints.py
    sketch: bytes
    learnt: bool = False  # whether the model was trained on it, in which case it is not scored

    @property
    def references(self) -> list[str]:
        """The captions to score against: none, if the model has learnt this photograph."""
        return [] if self.learnt else self.example.captions


def inspect(examples: Sequence[Example], source: Source) -> list[Photo | Skip]:
    """Returns a `Photo`, or the reason why it is unreadable, for each example that has a file.

    Every file is hashed, but only those that are new to the cache are decoded.
    """
    folder = files.cache_folder(source.cache) / "sketches"
    known, new = dict[str, list[str]](), dict[str, list[str]]()
    for file in folder.glob("[!.]*.json"):
        with contextlib.suppress(ValueError):  # a damaged file's photographs count as new
            known |= json.loads(file.read_bytes())

    def one(example: Example) -> Photo | Skip:
        assert example.path
        try:
            key = files.content_hash(example.path)
            if key not in known:
                summaries = (
                    fingerprints.fingerprint(example.path),
                    fingerprints.sketch(example.path),
                )
                known[key] = new[key] = [summary.hex() for summary in summaries]
        except UnreadableImage as error:
            return Skip(example.name, error.reason)
        except OSError as error:
            return Skip(example.name, f"it cannot be read ({error.strerror})")
        fingerprint, sketch = map(bytes.fromhex, known[key])
        return Photo(example, example.path, key, fingerprint, sketch)

    found = [example for example in examples if example.path]
    checked = prefetch(one, found, reading_threads())
    bar = progress(checked, "Checking photographs", "image", total=len(found))
    results = list(bar)
    if new:
        with contextlib.suppress(OSError):  # they can be made again
            files.write_json(folder / f"{min(new)}.json", new, indent=None)
    return results


def readable_photos(examples: Sequence[Example], source: Source) -> list[Photo]:
    """The photographs of `examples` that are on disk and can be read."""
    return [result for result in inspect(examples, source) if isinstance(result, Photo)]


def distinct_files(photos: Sequence[Photo]) -> list[Photo]:
    """One photograph for each distinct file, in an order that depends on the files alone."""
    by_key = {photo.key: photo for photo in photos}
    return [by_key[key] for key in sorted(by_key)]


def duplicate_groups(photos: Sequence[Photo], source: Source) -> Sequence[object]:
    """A label for each photograph, shared with those that count as its duplicates in `source`.

    The answer for a set of files is cached, as comparing many look-alikes takes a while.
    """
    keys = [photo.key for photo in photos]
    if source.keep_copies:
        return keys
    if source.copy_rule == "hash":
        return fingerprints.groups_by_hash([photo.fingerprint for photo in photos])
    distinct = distinct_files(photos)
    name = hashlib.sha256("".join(photo.key for photo in distinct).encode()).hexdigest()[:32]
    file = files.cache_folder(source.cache) / "duplicates" / f"{name}-v{copies.VERSION}.json"
    try:
        originals = json.loads(file.read_bytes())
    except (OSError, ValueError):
        groups = copies.duplicate_groups([x.path for x in distinct], [x.sketch for x in distinct])
        originals = {distinct[n].key: distinct[m].key for n, m in enumerate(groups) if n != m}
        with contextlib.suppress(OSError):  # it can be made again
            files.write_json(file, originals, indent=None)
    return [originals.get(key, key) for key in keys]


def _ignores_duplicates(source: Source) -> bool:
    """Under the hash rule, --keep-copies lets even identical files cross a data set's splits."""
    return source.keep_copies and source.copy_rule == "hash"


def mark_copies(dataset: Dataset, source: Source) -> None:
    """Sets `original` on duplicates. Call it before making splits, so that they stay together."""
    if _ignores_duplicates(source):
        return
    photos = readable_photos(dataset.examples, source)
    groups = defaultdict(list)
    for photo, label in zip(photos, duplicate_groups(photos, source), strict=True):
        groups[label].append(photo.example)
    repeated = [group for group in groups.values() if len(group) > 1]
    for group in repeated:
        first = min(str(example.id) for example in group)
        for example in group:
            example.original = first
    if repeated:
        log.info(
            "%d photographs have duplicates, such as %s and %s. Each stays in the same split as "
            "its duplicates.",
            *(len(repeated), repeated[0][0].name, repeated[0][1].name),
        )


def usable_photos(dataset: Dataset, splits: Sequence[str], source: Source) -> list[Photo]:
    """The photographs of `splits` that can be used, downloaded if need be.

    Unreadable files and duplicates of held-out images are left out, with a warning that names
    them. If that would lose a large share of the data, it raises instead.
    """
    examples = [example for split in splits for example in dataset.split(split)]
    by_set: dict[Path, list[Example]] = defaultdict(list)
    for example in examples:
        by_set[example.added_from or dataset.origin].append(example)
    for origin, own in by_set.items():
        remote = [example for example in distributed.local_share(own) if example.url]
        if remote:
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
        names = [example.name for example in own if example.id not in good]
        if len(names) > MAX_BAD_SHARE * len(own):
            unusable = set(names)
            remedy = "name their folder with --images"
            if origin != dataset.origin:
                remedy = "put them, or a link to their folder, beside its annotations"
            raise CaptioningError(
                f"{len(names):,} of the {len(own):,} photographs of {origin} cannot be used:\n"
                f"{listed([skip for skip in bad if skip.item in unusable], 5)}\n"
                f"If they are elsewhere, {remedy}. `captioning data` lists them all."
            )
    readable = [good[example.id] for example in examples if example.id in good]
    photos = without_leaks(dataset, readable, source)
    if "train" in splits and source.copy_rule == "pixels":
        _refuse_large_group(dataset)
        _refuse_large_losses(dataset, readable, photos, source)
    skipped = list(dict.fromkeys([*dataset.leaks, *bad, *dataset.skipped]))
    if skipped:
        log.warning(
            "%d skipped; `captioning data` lists all:\n%s", len(skipped), listed(skipped, 10)
        )
    return photos


def without_leaks(dataset: Dataset, photos: list[Photo], source: Source) -> list[Photo]:
    """Returns `photos` without those that duplicate a held-out image of another split or data set.

    A photograph that is in both val and test stays in test. `dataset.leaks` lists those left out.
    """
    here = {photo.example.id for photo in photos}
    others = [e for e in dataset.split("test") + dataset.split("val") if e.id not in here]
    every = photos + readable_photos(others, source)
    groups = duplicate_groups(every, source)
    held_out: dict[object, Example] = {}
    for split in ("test", "val"):
        for photo, group in zip(every, groups, strict=True):
            if photo.example.split == split:
                held_out.setdefault(group, photo.example)
    kept, dataset.leaks = [], []
    for photo, group in zip(photos, groups, strict=False):
        own, owner = photo.example, held_out.get(group, photo.example)
        may_share = own.split == owner.split or _ignores_duplicates(source)
        if own.added_from == owner.added_from and may_share:
            kept.append(photo)
        else:
            dataset.leaks.append(
                Skip(own.name, f"it is a copy of {owner.name}, a {owner.split} image")
            )
    return kept


def _refuse_large_group(dataset: Dataset) -> None:
    """Raises if the duplicates of one photograph took much of the data into a held-out split."""
    held_out = dataset.split("val") + dataset.split("test")
    sizes = Counter((e.added_from, e.original) for e in held_out if e.original)
    for group, size in sizes.most_common(1):
        if size - 1 > max(MAX_BAD_SHARE * (len(dataset.examples) + dataset.unused), FEW_DUPLICATES):
            first, second, *_ = (e for e in held_out if (e.added_from, e.original) == group)
            raise CaptioningError(
                f"{size:,} images of {dataset.origin}, such as {first.name} and {second.name}, are "
                f"duplicates of one photograph. They would all go to the {first.split} split, and "
                "be lost to training. Keep one of them, or give --keep-copies if they are really "
                "different photographs."
            )


def _refuse_large_losses(
    dataset: Dataset, before: Sequence[Photo], after: Sequence[Photo], source: Source
) -> None:
    """Raises if leaving out duplicates took a large share of some split."""
    sizes, left = (Counter(photo.example.split for photo in own) for own in (before, after))
    for split, lost in (sizes - left).items():
        if lost > max(MAX_BAD_SHARE * sizes[split], FEW_DUPLICATES):
            names = {photo.example.name for photo in before if photo.example.split == split}
            remedy = "Put each photograph in one split only"
            if not source.keep_copies:
                remedy += ", or give --keep-copies if these are really different photographs"
            raise CaptioningError(
                f"{lost:,} of the {sizes[split]:,} {split} images of {dataset.origin} are "
                "duplicates of held-out images, and would be left out:\n"
                f"{listed([skip for skip in dataset.leaks if skip.item in names], 5)}\n"
                f"{remedy}. `captioning data` lists them all."
            )


def listed(skipped: Sequence[Skip], limit: int) -> str:
    """The first `limit` skipped items with their reasons, one to a line."""
    lines = [f"  {skip.item}: {skip.reason}" for skip in skipped[:limit]]
    if len(skipped) > limit:
        lines.append(f"  and {len(skipped) - limit:,} more")
    return "\n".join(lines)

"""Checking the photographs before any long work starts."""

import os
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
    if urls := {e.path: e.url for e in distributed.local_share(examples) if e.path and e.url}:
        lock = dataset.origin / f".images-{os.environ.get('LOCAL_RANK', 0)}.lock"
        download.fetch_images(urls, lock)
    distributed.barrier()

    shares = distributed.gather(inspect(distributed.share(examples), known))
    results = [result for share in shares for result in share]
    good = {result.example.id: result for result in results if isinstance(result, Photo)}
    bad = [result for result in results if isinstance(result, Skip)]
    lost = {example.name for example in examples if example.path is None}
    bad += [skip for skip in dataset.skipped if skip.item in lost]
    if len(good) < (1 - MAX_BAD_SHARE) * len(examples):
        raise CaptioningError(
            f"{len(examples) - len(good):,} of the {len(examples):,} photographs of "
            f"{dataset.origin} cannot be used:\n{listed(bad, 5)}\nIf they are elsewhere, name "
            "their folder with --images. `captioning data` lists them all."
        )
    if skipped := list(dict.fromkeys([*bad, *dataset.skipped])):
        log.warning(
            "%d skipped; `captioning data` lists all:\n%s", len(skipped), listed(skipped, 10)
        )
    return [good[example.id] for example in examples if example.id in good]


def listed(skipped: Sequence[Skip], limit: int) -> str:
    lines = [f"  {skip.item}: {skip.reason}" for skip in skipped[:limit]]
    if len(skipped) > limit:
        lines.append(f"  and {len(skipped) - limit:,} more")
    return "\n".join(lines)

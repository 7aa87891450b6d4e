"""Matching the names in annotations to files on disk."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from itertools import takewhile
from operator import eq
from pathlib import Path

from captioning.data.dataset import Dataset, Example, Skip
from captioning.data.images import find_images
from captioning.system.errors import CaptioningError

# Beside the annotations' folder, only these are searched: other neighbours may be other data.
IMAGE_FOLDER = re.compile(
    r"(flicke?r\w*[-_])?(images?|imgs|photos|dataset)|(train|val|test)\d*", re.I
)
DEPTH = 3
NOT_FOUND = "the photograph was not found"


def locate(dataset: Dataset, images: Path | None) -> None:
    """Fill in each example's path. Examples that turn out to be one file become one."""
    if images and not images.is_dir():
        raise CaptioningError(f"--images {images} is not a folder. Check the path.")
    home = dataset.origin if dataset.origin.is_dir() else dataset.origin.parent
    for example in dataset.examples:
        if example.path is None and os.path.isfile(direct := (images or home) / example.name):
            example.path = direct
    if lost := [example for example in dataset.examples if example.path is None]:
        roots = [images or home]
        if not images and dataset.origin.is_file():
            roots += sorted(p for p in home.parent.glob("*") if IMAGE_FOLDER.fullmatch(p.name))
        _search(dataset, lost, roots)
    _merge_duplicates(dataset)


def _parts(name: object) -> list[str]:
    """Last part first, in the form in which Windows and macOS would call two names equal."""
    return unicodedata.normalize("NFC", str(name)).casefold().replace("\\", "/").split("/")[::-1]


def _search(dataset: Dataset, lost: list[Example], roots: list[Path]) -> None:
    """Take the file whose path ends most like the name, if there is just one."""
    on_disk = defaultdict(set)
    for root in roots:
        for path in find_images(root, DEPTH):
            name = _parts(path.name)[0]
            on_disk[name].add(path)
            on_disk[os.path.splitext(name)[0]].add(path)
    uses = Counter(parts[0] for parts in {tuple(_parts(e.name)) for e in dataset.examples})
    for example in lost:
        name, *folders = _parts(example.name)
        likeness = {
            path: len(list(takewhile(bool, map(eq, folders, _parts(path.parent)))))
            for path in on_disk.get(name, ())
        }
        # With both a/1.jpg and b/1.jpg listed, one must not stand in for the other.
        needed = max([*likeness.values(), int(bool(folders) and uses[name] > 1)])
        best = sorted(path for path in likeness if likeness[path] == needed)
        if len(best) == 1:
            example.path = best[0]
        else:
            reason = f"it could be {best[0]} or {best[1]}; give --images" if best else NOT_FOUND
            dataset.skipped.append(Skip(example.name, reason))


def _merge_duplicates(dataset: Dataset) -> None:
    first: dict[object, Example] = {}
    for example in dataset.examples:
        same = first.setdefault(example.path or id(example), example)
        if same is not example and same.split != example.split:
            dataset.skipped.append(Skip(example.name, f"it is already in the {same.split} split"))
        elif same is not example:
            same.captions += example.captions
    dataset.examples = list(first.values())
    if len({str(example.id) for example in dataset.examples}) < len(dataset.examples):
        dataset.instances = []  # each split numbers its images afresh, so go by their names
        for example in dataset.examples:
            example.id = example.name

"""Finds the photograph for each name in the annotations, and the splits that folders imply."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from captioning.config.settings import Source, Split
from captioning.data import unpacking
from captioning.data.dataset import SPLIT_NAMES, Dataset, Example, Skip, id_key, split_in
from captioning.data.images import IMAGE_FOLDER, find_images, is_image_name
from captioning.system import files
from captioning.system.errors import CaptioningError

DEPTH = 3
NOT_FOUND = "the photograph was not found"
_SPLIT = rf"({'|'.join(SPLIT_NAMES)})[-_ ]?(\d*|images|imgs|photos|set|data|ids|list|files)"
_SPLIT_FOLDER, _SPLIT_LIST = re.compile(_SPLIT), re.compile(rf"(?:[^.].*[-_. ])?{_SPLIT}\.txt")


def locate(dataset: Dataset, source: Source) -> None:
    """Fills in each example's path, and merges examples that turn out to name the same file."""
    home = dataset.origin if dataset.origin.is_dir() else dataset.origin.parent
    images = Path(source.images).expanduser().absolute() if source.images else None
    if images and images.suffix.lower() == ".zip" and images.is_file():
        images = unpacking.unzipped(images, source.cache)
    if images and not images.is_dir():
        raise CaptioningError(f"--images {images} is not a folder. Check the path.")
    for example in dataset.examples:
        if example.path is None:
            direct = (images or home) / example.name
            example.path = direct if os.path.isfile(direct) else None
    if _missing(dataset):
        roots = [images or home]
        if not images and dataset.origin.is_file():  # also look in sister folders such as images/
            roots += sorted(p for p in home.parent.glob("*") if IMAGE_FOLDER.fullmatch(p.name))
        _find(dataset, roots, source.cache)
    _merge_duplicates(dataset)
    if source.split_column != "none":
        _take_splits(dataset, home, source.encoding)


def _missing(dataset: Dataset) -> list[Example]:
    return [example for example in dataset.examples if example.path is None]


def _find(dataset: Dataset, roots: list[Path], cache: str | None) -> None:
    """Searches for the missing photographs, matching their names more loosely at each step.

    A looser step is taken only while most photographs are missing. Otherwise one missing file could
    be replaced by another with a similar name.
    """
    on_disk = [path for root in roots for path in find_images(root, DEPTH)]
    reasons = _search(dataset, on_disk, lambda name: name)
    zips = sorted(path for path in roots[0].glob("[!.]*") if path.suffix.lower() == ".zip")
    for archive in zips:
        if 2 * len(_missing(dataset)) > len(dataset.examples):
            wanted = {loose_name(example.name) for example in _missing(dataset)}
            if wanted.intersection(map(loose_name, unpacking.zipped_names(archive))):
                on_disk += find_images(unpacking.unzipped(archive, cache))
    if zips:
        reasons |= _search(dataset, on_disk, lambda name: name)
    if 2 * len(_missing(dataset)) > len(dataset.examples):
        reasons |= _search(dataset, on_disk, loose_name)
    if len(_missing(dataset)) == len(dataset.examples):  # perhaps 17 stands for 17_front.png
        reasons |= _search(dataset, on_disk, loose_name, lambda x: loose_name(x).split("_")[0])
    dataset.skipped += [Skip(e.name, reasons.get(e.name, NOT_FOUND)) for e in _missing(dataset)]


def loose_name(name: object) -> str:
    """Returns a file's name without its suffix, Label Studio's prefix, or COCO's leading zeros."""
    file = _reversed_parts(unquote(str(name)).rpartition("?d=")[2])[0].strip()
    stem = os.path.splitext(file)[0] if is_image_name(file) else id_key(file)
    stem = re.sub(r"^[0-9a-f]{8}-(?!([0-9a-f]{4}-){3})", "", stem).replace(" ", "_")
    number = re.fullmatch(r"(?:coco_(?:[a-z]+\d{4}_)?)?0*(\d+)", stem)
    return number[1] if number else stem


def _reversed_parts(name: object) -> list[str]:
    """Returns a path's parts, last first, ignoring letter case as Windows and macOS do."""
    return unicodedata.normalize("NFC", str(name)).casefold().replace("\\", "/").split("/")[::-1]


def _search(
    dataset: Dataset,
    paths: list[Path],
    form: Callable[[str], str],
    form_on_disk: Callable[[str], str] | None = None,
) -> dict[str, str]:
    """Gives each missing example the file whose path ends most like its name.

    Names are compared after `form`, or `form_on_disk` for files, has simplified them. Returns the
    reason to skip each name that several files fit equally well.
    """
    on_disk, reasons = defaultdict(set), {}
    for path in paths:
        name = (form_on_disk or form)(_reversed_parts(path.name)[0])
        on_disk[name].add(path)
        on_disk[os.path.splitext(name)[0] if is_image_name(name) else name].add(path)
    listed = {tuple(_reversed_parts(example.name)) for example in dataset.examples}
    uses = Counter(form(parts[0]) for parts in listed)
    for example in _missing(dataset):
        name, *folders = _reversed_parts(example.name)
        likeness = {path: _likeness(folders, path) for path in on_disk.get(form(name), ())}
        # With both a/1.jpg and b/1.jpg listed, one must not stand in for the other.
        needed = max([*likeness.values(), 0.5 * (bool(folders) and uses[form(name)] > 1)])
        best = sorted(path for path in likeness if likeness[path] == needed)
        if len(best) == 1:
            example.path = best[0]
        elif best:
            reasons[example.name] = f"it could be {best[0]} or {best[1]}; give --images"
    return reasons


def _likeness(folders: list[str], path: Path) -> float:
    """Returns how many of a name's last folders are also the last folders of `path`.

    If there are none, but the folders all appear further up in the path, it returns 0.5.
    """
    own = _reversed_parts(path.parent)
    shared = len(os.path.commonprefix([folders, own]))  # noqa: RUF071
    if shared:
        return shared
    return 0.5 if folders and set(folders) <= set(own) else 0


def _take_splits(dataset: Dataset, home: Path, encoding: str | None) -> None:
    """If the annotations give no splits, takes them from lists of names, or else from folders."""
    if any(example.split for example in dataset.examples):
        return
    splits, origin = _listed_splits(dataset.examples, home, encoding), "the lists beside it"
    # A file that is named after a split, such as BLIP's training file, mixes folders on purpose.
    if not any(splits) and not (dataset.origin.is_file() and split_in(dataset.origin.name)):
        splits, origin = _folder_splits([e.name for e in dataset.examples]), "folder names"
        if not any(splits):
            splits = _folder_splits([e.path for e in dataset.examples])
    if any(splits):
        dataset.fields["split"], rest = origin, None if "train" in splits else SPLIT_NAMES["train"]
        for example, split in zip(dataset.examples, splits, strict=True):
            example.split = split or rest


def _listed_splits(examples: list[Example], home: Path, encoding: str | None) -> list[Split | None]:
    """Returns each example's split by files such as test.txt or Flickr_8k.devImages.txt."""
    exact = {
        name.strip(): SPLIT_NAMES[match[1]]
        for path in sorted(home.glob("*.[tT][xX][tT]"))
        if (match := _SPLIT_LIST.fullmatch(path.name.lower()))
        for name in files.read_text(path, encoding).splitlines()
    }
    loose = {loose_name(name): split for name, split in exact.items()}
    return [exact.get(e.name) or loose.get(loose_name(e.name)) for e in examples] if exact else []


def _folder_splits(paths: Sequence[Path | str | None]) -> list[Split | None]:
    """Returns each path's split by folders such as train/, below the folder that all share."""
    homes = [os.path.dirname(path or "") for path in paths]
    parts = {home: _reversed_parts(home)[::-1] for home in set(homes) if home}
    shared = len(os.path.commonprefix([*parts.values()]))  # noqa: RUF071
    matches = {home: map(_SPLIT_FOLDER.fullmatch, x[shared:]) for home, x in parts.items()}
    splits = {home: next((SPLIT_NAMES[m[1]] for m in x if m), None) for home, x in matches.items()}
    found = set(splits.values())
    return list(map(splits.get, homes)) if len(found) > 1 and found & {"val", "test"} else []


def _merge_duplicates(dataset: Dataset) -> None:
    """Merges the examples that have the same file, and makes sure that ids are unique."""
    first: dict[object, Example] = {}
    for example in dataset.examples:
        same = first.setdefault(example.path or id(example), example)
        if same is not example and same.split != example.split:
            dataset.skipped.append(Skip(example.name, f"it is already in the {same.split} split"))
        elif same is not example:
            same.captions += example.captions
    dataset.examples = list(first.values())
    if len({str(example.id) for example in dataset.examples}) < len(dataset.examples):
        dataset.instances = []  # each split numbers its images afresh, so names become the ids
        for example in dataset.examples:
            example.id = example.name

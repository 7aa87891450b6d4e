"""Writing captions as text files beside their photographs, without hiding anyone's own captions.

When a folder is read as data, text files beside the pictures come before a table or a folder of
text files. Writing them into such a data set would put the model's captions in place of people's.
"""

import contextlib
import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from captioning.config.settings import Source
from captioning.data.dataset import SPLIT_NAMES
from captioning.data.formats.folders import read_path
from captioning.data.formats.sidecars import SUFFIXES
from captioning.data.images import IMAGE_FOLDER, is_image_name
from captioning.data.locate import DEPTH, locate, loose_name
from captioning.system import files
from captioning.system.console import log
from captioning.system.errors import CaptioningError

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".token", ".xlsx")
OWN_TABLE = b"image,caption,confidence,"  # how the output of `caption --csv` starts


class Sidecars:
    """Writes the files of `caption --sidecars`. Raises at once if they would hide captions."""

    def __init__(self, photos: Sequence[Path]) -> None:
        self.written = self.kept = 0
        folders = sorted({_absolute(photo).parent for photo in photos})
        # A data set such as images/train and images/val is read as a whole.
        homes = {folder.parent for folder in folders if IMAGE_FOLDER.fullmatch(folder.parent.name)}
        folders += sorted({x for home in homes for x in _subfolders(home)} - {*folders})
        pictures = {folder: _pictures(folder) for folder in folders}
        self._stems = Counter(x.with_suffix("") for own in pictures.values() for x in own)
        with _quiet():
            hidden = next(_captions_elsewhere(pictures), None)
        if hidden:
            picture, captions = hidden
            raise CaptioningError(
                f"{picture} already has a caption in {captions}, and text files beside the "
                "photographs would be read in its place. Nothing was written. Save the model's "
                "captions with --csv instead, or copy the photographs to a new folder."
            )

    def write(self, photo: Path, sentence: str) -> None:
        """Writes a.txt for a.jpg, unless it has a caption. If a.png exists too, it is a.jpg.txt."""
        names = (start + suffix for start in (photo.stem, photo.name) for suffix in SUFFIXES)
        if any(os.path.lexists(photo.with_name(name)) for name in names):
            self.kept += 1
            return
        shares_stem = self._stems[_absolute(photo).with_suffix("")] > 1
        name = photo.name if shares_stem else photo.stem
        files.write_text(photo.with_name(f"{name}.txt"), sentence + "\n")
        self.written += 1


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the readers' remarks, which would be about files that the user has not named."""
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def _captions_elsewhere(pictures: dict[Path, list[Path]]) -> Iterator[tuple[Path, Path]]:
    """Yields pictures, each with a file that has its caption but is not its sidecar.

    `pictures` lists the pictures of each folder.
    """
    texts_in = functools.cache(_texts_in_sisters)  # many folders have the same sisters
    for folder, own in pictures.items():
        for sisters in _sister_folders(folder):
            texts = texts_in(*sisters)
            for picture in own:
                for text in texts.get(picture.stem, []) + texts.get(picture.name, []):
                    if _has_words(text):
                        yield picture, text

    every = {picture.resolve() for own in pictures.values() for picture in own}
    names = {loose_name(picture.name) for own in pictures.values() for picture in own}
    roots = {root for folder in pictures for root in (folder, *folder.parents[:DEPTH])}
    places = {root / name for root in roots for name in ("", "annotations", *SPLIT_NAMES)}
    for table in (table for place in sorted(places) for table in _loose_files(place, TABLES)):
        for picture in _pictures_captioned_by(table, names):
            if picture.resolve() in every:
                yield picture, table


def _sister_folders(folder: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Where text files for the pictures of `folder` may be kept, for `_texts_in_sisters`.

    Those of images/a may be in text/a, in text, or in a folder inside images/a.
    """
    yield folder, ()
    for root in folder.parents[:DEPTH]:
        top, *below = folder.relative_to(root).parts
        yield root, tuple(below)
        if below and IMAGE_FOLDER.fullmatch(top):
            yield root, ()


def _texts_in_sisters(root: Path, below: tuple[str, ...]) -> dict[str, list[Path]]:
    """The text files in root/below and in root/*/below that have no picture beside them."""
    by_stem = defaultdict(list)
    for sister in (root, *_subfolders(root)):
        for text in _loose_files(sister.joinpath(*below), SUFFIXES):
            by_stem[text.stem].append(text)
    return by_stem


def _pictures_captioned_by(table: Path, names: set[str]) -> list[Path]:
    """The pictures that a file gives captions for. None, if it has none of `names`."""
    with contextlib.suppress(CaptioningError, OSError):  # most files nearby are not annotations
        with table.open("rb") as file:
            if file.read(len(OWN_TABLE)) == OWN_TABLE:
                return []
        # If the reader cannot choose among several columns of captions, any of them will do here.
        for column in (None, "2"):
            with contextlib.suppress(CaptioningError):
                dataset = read_path(table, Source(caption_column=column))
                if not any(loose_name(example.name) in names for example in dataset.examples):
                    return []
                locate(dataset, Source())
                return [x.path for x in dataset.examples if x.path and x.captions]
    return []


def _has_words(text: Path) -> bool:
    """A detector's labels are also a text file for each picture, but hold only numbers."""
    return bool(re.search(rb"[^\d\s.,e+-]", text.read_bytes()))


def _loose_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files of a folder that have one of `suffixes`, and are not a picture's sidecar."""
    taken = {name for picture in _pictures(folder) for name in (picture.stem, picture.name)}
    found = (path for path in _listing(folder) if path.suffix.lower() in suffixes)
    return [path for path in found if path.stem not in taken and os.path.isfile(path)]


def _pictures(folder: Path) -> list[Path]:
    return [path for path in _listing(folder) if is_image_name(path.name)]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _listing(folder) if not path.suffix and os.path.isdir(path)]


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:  # it does not exist, or is someone else's
        return []


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))

"""Reads sidecars: a text file for each picture, with one of its captions on each line."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from captioning.config.settings import Source
from captioning.data.dataset import SPLIT_NAMES, Dataset
from captioning.data.formats import fields, unfenced
from captioning.data.formats.fields import Fields, ImageFile, Row
from captioning.data.formats.records import collect
from captioning.data.images import IMAGE_FOLDER, is_image_name
from captioning.system import decoding, files

Sidecars = dict[Path, dict[str, Path]]  # each picture's text files, by the field that they fill

SUFFIXES = (".txt", ".TXT", ".caption")


def find_beside(pictures: list[Path]) -> Sidecars:
    """Returns every picture, with the sidecar in its own folder if it has one."""
    found = {picture: _sidecar_of(picture) for picture in pictures}
    return {picture: {"caption": text} if text else {} for picture, text in found.items()}


def _sidecar_of(picture: Path) -> Path | None:
    names = (start + suffix for start in (picture.stem, picture.name) for suffix in SUFFIXES)
    return next(filter(os.path.isfile, map(picture.with_name, names)), None)


def find_apart(top: Path, pictures: list[Path], texts: list[Path]) -> Sidecars:
    """Returns the pictures that have sidecars in a sister folder, as text/1.txt for images/1.jpg.

    The sister folder's name becomes the field's name, so that --caption-column can choose one.
    """
    repeats = Counter(picture.stem for picture in pictures)

    def keys(path: Path) -> dict[tuple[str, ...], str]:
        """Returns the keys by which a file is matched, each with the folder that it leaves out.

        The key is the stem if no other picture has it. Otherwise there is one for each folder in
        the path: the path without that folder.
        """
        stem = Path(path.stem).stem if is_image_name(path.stem) else path.stem
        homes = path.parent.parts[len(top.parts) :]
        if repeats[stem] < 2:
            return {(stem,): next((x for x in homes if x.lower() not in SPLIT_NAMES), "caption")}
        return {(*homes[:n], *homes[n + 1 :], stem): home for n, home in enumerate(homes)}

    index: dict[object, dict[str, Path]] = defaultdict(dict)
    for sidecar in texts:
        for key, home in keys(sidecar).items():
            if home.lower() not in SPLIT_NAMES and index[key].setdefault(home, sidecar) != sidecar:
                return {}  # two files could belong to one picture, so the layout is not this one
    found = [(p, own, index[key]) for p in pictures for key, own in keys(p).items() if key in index]
    if any(repeats[picture.stem] > 1 for picture, _, _ in found):  # some may be masks
        found = fields.narrow(found, lambda x: IMAGE_FOLDER.fullmatch(x[1]))
    return {picture: by_folder for picture, _, by_folder in found}


def read(folder: Path, sidecars: Sidecars, source: Source) -> Dataset:
    """Reads the sidecars as a data set."""
    lines = _lines_by_file(folder, sidecars, source.encoding)
    rows = []
    for picture, by_field in sidecars.items():
        name = picture.relative_to(folder).as_posix()
        texts = {key: lines[sidecar] for key, sidecar in by_field.items()}
        image = ImageFile(name, picture) if is_image_name(name) else name
        split = SPLIT_NAMES.get(name.partition("/")[0].lower())
        rows.append(Row("", {"image": image, **texts}, split))
    default = Fields() if all(found.keys() <= {"caption"} for found in sidecars.values()) else None
    return collect(fields.table_of("sidecar", folder, rows, source, default), source)


def _lines_by_file(folder: Path, sidecars: Sidecars, encoding: str | None) -> dict[Path, list[str]]:
    """Decodes the files of each field together. Another field may be in another language."""
    paths_by_field: dict[str, set[Path]] = defaultdict(set)
    for found in sidecars.values():
        for field, path in found.items():
            paths_by_field[field].add(path)
    lines = {}
    for paths in map(sorted, paths_by_field.values()):
        contents = {str(path): files.read_bytes(path) for path in paths}
        texts = decoding.decode_together(contents, folder, encoding)
        for path in paths:
            lines[path] = files.split_lines(unfenced(texts[str(path)]).rstrip())
    return lines

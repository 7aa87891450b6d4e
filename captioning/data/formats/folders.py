"""Which annotations in a folder to read."""

import os
import re
from pathlib import Path

from captioning.config.options import Source
from captioning.data.dataset import SPLIT_NAMES, Dataset, split_in
from captioning.data.formats import parallel, read_file, shards
from captioning.data.formats.records import Record, collect
from captioning.data.images import find_images
from captioning.system import files
from captioning.system.errors import CaptioningError

KNOWN_LAYOUTS = (  # the first that matches is read
    ("dataset_*.json",),
    ("annotations/captions_*.json", "captions_*.json"),
    ("*.token.txt", "*/*.token.txt", "*.token"),
    ("metadata.jsonl", "metadata.csv", "*/metadata.jsonl", "*/metadata.csv"),
)
ANY_TABLE = tuple(
    f"{folder}*.{suffix}"
    for folder in ("", "annotations/")
    for suffix in ("csv", "CSV", "tsv", "json", "jsonl", "txt")
)
SHARDS = tuple(f"{'*/' * depth}*{suffix}" for depth in range(4) for suffix in shards.SUFFIXES)
NOT_ANNOTATIONS = re.compile(r"\.|~\$|readme|licen[cs]e|instances_|dataset_(info|dict)", re.I)
NOTES = (".txt", ".TXT", ".caption")


def read_folder(folder: Path, source: Source) -> Dataset:
    for patterns in KNOWN_LAYOUTS:
        if found := _matching(folder, patterns):
            return _read_together(folder, found, source)
    pictures = list(find_images(folder))
    beside = {note for picture in pictures if (note := _note_beside(picture))}
    tables = [path for path in _matching(folder, ANY_TABLE) if path not in beside]
    if beside and (not tables or 2 * len(beside) >= len(pictures)):
        return _read_notes(folder, pictures, source)
    if groups := parallel.groups(folder):
        return parallel.read(folder, groups, source)
    packed = _matching(folder, SHARDS)
    if packed and (not tables or (len(packed) > 1 and len(pictures) < 10)):
        return shards.read(folder, _one_set(folder, packed), source)
    if tables:
        return _read_together(folder, tables, source)
    raise CaptioningError(
        f"{folder} holds {'no captions' if pictures else 'no pictures and no captions'}. Give a "
        "folder with an annotation file or a .txt beside each picture, or the file itself."
    )


def _one_set(folder: Path, paths: list[Path]) -> list[Path]:
    """Beside tars, Parquet files are only an index. Folders other than splits are other sets."""
    paths = [path for path in paths if path.suffix != ".parquet"] or paths
    homes = {
        Path(*(part for part in path.parent.relative_to(folder).parts if not split_in(part)))
        for path in paths
    }
    if len(homes) > 1:
        raise CaptioningError(
            f"{folder} has several sets of shards, in {', '.join(sorted(map(str, homes))[:6])}. "
            "Add the folder of one to the path."
        )
    return paths


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    found = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path for path in found if not NOT_ANNOTATIONS.match(path.name))


def _read_together(folder: Path, paths: list[Path], source: Source) -> Dataset:
    """One file, or one for each split."""
    if any("2017" in path.name for path in paths):  # COCO 2014 holds the same images
        paths = [path for path in paths if "2014" not in path.name]
    if len(paths) == 1:
        return read_file(paths[0], source)
    splits = [split_in(str(path.relative_to(folder))) for path in paths]
    if None in splits or len(set(splits)) < len(splits):
        names = ", ".join(str(path.relative_to(folder)) for path in paths[:6])
        raise CaptioningError(
            f"{folder} has several files that could be the annotations: {names}. "
            "Give the one to read as the data."
        )
    parts = [read_file(path, source) for path in paths]
    dataset = Dataset(parts[0].format, folder)
    for part, split in zip(parts, splits, strict=True):
        if part.origin.stem == "metadata":  # its names start from its own folder
            for example in part.examples:
                example.id = example.name = f"{part.origin.parent.name}/{example.name}"
        dataset.extend(part, split)
    return dataset


def _note_beside(picture: Path) -> Path | None:
    names = (start + suffix for start in (picture.stem, picture.name) for suffix in NOTES)
    return next((note for name in names if os.path.isfile(note := picture.with_name(name))), None)


def _read_notes(folder: Path, pictures: list[Path], source: Source) -> Dataset:
    """A text file beside each picture, with a caption on each line."""

    def record(picture: Path) -> Record:
        name, note = picture.relative_to(folder).as_posix(), _note_beside(picture)
        lines = files.split_lines(files.read_text(note, source.encoding)) if note else []
        split = SPLIT_NAMES.get(name.partition("/")[0].lower())
        return Record("", name, [line for line in lines if line.strip()], split, path=picture)

    return collect(Dataset("sidecar", folder), map(record, pictures))

"""Chooses which annotation files to read, from a path, a folder or a glob."""

import functools
import glob
import re
from collections.abc import Callable
from pathlib import Path

from captioning.config.settings import Source
from captioning.data import unpacking
from captioning.data.dataset import SPLIT_NAMES, BoxFile, Dataset, split_in
from captioning.data.formats import archives, fields, parallel, read_table, sidecars
from captioning.data.formats.fields import NotAnnotations, RawTable
from captioning.data.formats.records import collect, image_in
from captioning.data.images import find_files, is_image_name
from captioning.system import files
from captioning.system.errors import CaptioningError

_TABLE = r"([^/]*\.(csv|tsv|jsonl?|txt|xlsx)|[^/]*(caption|annot)[^/]*\.ya?ml)"
KNOWN_LAYOUTS = (  # the first that matches, and holds captions, is read
    r"dataset_[^/]*\.json",
    r"(annotations/)?captions_[^/]*\.json",
    r"([^/]*/)?[^/]*\.token\.txt|[^/]*\.token",
    r"([^/]*/)?metadata\.(jsonl|csv)",
)
NOT_ANNOTATIONS = re.compile(
    r"~\$|readme|licen[cs]e|instances_|(dataset)?_(info|dict)|(state|sizes|.*_stats)\.json$|cache-",
    re.I,
)
Parser = Callable[[Path], RawTable]
# How sure it is that a file holds captions, from least to most.
NO_CAPTIONS, SOME_TEXT, LIKELY, SURE = range(4)
_CAPTIONS_NAME = re.compile(r"caption|annot", re.I)
_RESULTS_NAME = re.compile(r"pred|result|output|generated|hyp", re.I)


def read_path(path: Path, source: Source) -> Dataset:
    """Reads the annotations in a file, a folder, a zip or a glob, without finding photographs."""
    # A file may be parsed to choose among several, and is then not parsed again to be read.
    parse = functools.cache(lambda file: read_table(file, source))
    with files.limiting_depth(path):
        if path.suffix.lower() == ".zip" and path.is_file():
            path = unpacking.unzipped(path, source.cache)
            inner = list(path.iterdir())
            if len(inner) == 1 and inner[0].is_dir():
                path = inner[0]
        if path.is_dir():
            return _read_folder(path, source, parse)
        if path.is_file():
            return _read_file(path, source, parse)
        found = sorted(map(Path, glob.glob(str(path), recursive=True)))
        if found:
            folder = next(parent for parent in path.parents if parent.is_dir())
            return _read_together(folder, found, source, parse)
    raise CaptioningError(
        f"{path} does not exist. Check the path. Data is a folder, an annotation file, "
        "scenes, coco, coco-wide, a subset such as coco-5k, or hf://datasets/owner/name."
    )


def _read_file(path: Path, source: Source, parse: Parser) -> Dataset:
    """Reads one annotation file, and notes any file of object boxes that belongs with it."""
    if parallel.lists_names(path) and not source.delimiter:
        for folder in (path.parent, path.parent.parent):
            captions = parallel.find(list(find_files(folder, 1))).get(path)
            if captions:
                return parallel.read(folder, {path: captions}, source)
        raise CaptioningError(
            f"{path} lists images, but has no captions. Put them in a file beside it, line for "
            f"line, called {path.name.partition('.')[0]}_captions.txt."
        )
    dataset = collect(parse(path), source)
    boxes = []
    if dataset.format == "coco":
        boxes = [path.with_name(path.name.replace("captions", "instances"))]
    elif dataset.format == "karpathy":
        homes = sorted({example.name.rpartition("/")[0] for example in dataset.examples})
        boxes = [path.parent / "annotations" / f"instances_{home}.json" for home in homes]
    dataset.instances = [BoxFile(file) for file in boxes if file != path and file.is_file()]
    return dataset


def _read_folder(folder: Path, source: Source, parse: Parser) -> Dataset:
    """Tries the layouts in turn, and passes over any file that is only an index of images."""

    def matching(pattern: str, paths: list[Path]) -> list[Path]:
        wanted, start = re.compile(pattern, re.I), len(str(folder / "x")) - 1
        found = (p for p in paths if wanted.fullmatch(p.as_posix()[start:]))
        return sorted(path for path in found if not NOT_ANNOTATIONS.match(path.name))

    @functools.cache
    def certainty(path: Path) -> int:
        return _certainty(path, parse)

    near = list(find_files(folder, 1, lambda name: not is_image_name(name)))
    doubtful: list[Path] = []  # files with a well-known name that may hold no captions
    for pattern in KNOWN_LAYOUTS:
        found = matching(pattern, near)
        if any(certainty(path) == SURE for path in found):
            return _read_together(folder, found, source, parse)
        doubtful += found

    every = list(find_files(folder))
    pictures = [path for path in every if is_image_name(path.name)]
    beside = sidecars.find_beside(pictures)
    taken = {found["caption"] for found in beside.values() if found}
    loose = [path for path in near if path not in taken]
    tables = matching(f"(annotations/)?{_TABLE}", loose)
    tables = tables or matching(f"({'|'.join(SPLIT_NAMES)})/{_TABLE}", loose)
    tables = sorted({*tables, *doubtful})
    if any(certainty(path) == LIKELY for path in doubtful):
        surest = [path for path in tables if certainty(path) == SURE] or doubtful
        return _read_together(folder, _likeliest(folder, surest, certainty), source, parse)

    if taken and (2 * len(taken) >= len(pictures) or not any(map(certainty, tables))):
        return sidecars.read(folder, beside, source)
    groups = parallel.find(near)
    if groups:
        return parallel.read(folder, groups, source)
    shards = [path for path in matching(".*", every) if archives.kind_of(path)]
    if shards and ((len(shards) > 1 and len(pictures) < 10) or not any(map(certainty, tables))):
        return _read_together(folder, shards, source, parse)

    texts = [path for path in every if path.suffix in sidecars.SUFFIXES and path not in taken]
    non_sidecars = [x for x in tables if x.suffix != ".txt" or _CAPTIONS_NAME.search(x.name)]
    if not any(map(certainty, non_sidecars)):
        apart = sidecars.find_apart(folder, pictures, texts)
        if 4 * len(apart) > len(pictures):
            return sidecars.read(folder, apart, source)
        if not pictures and len(texts) > 4:  # the pictures are elsewhere
            return sidecars.read(folder, {x.with_suffix(""): {"caption": x} for x in texts}, source)

    tables = fields.narrow(tables, lambda path: not parallel.lists_names(path))
    if tables:
        return _read_together(folder, _likeliest(folder, tables, certainty), source, parse)
    raise CaptioningError(
        f"{folder} holds {'no captions' if pictures else 'no pictures and no captions'}. Give a "
        "folder with an annotation file or a .txt beside each picture, or the file itself."
    )


def _certainty(path: Path, parse: Parser) -> int:
    """Judges whether a file holds captions by the name of the field that would be read."""
    try:
        table = parse(path)
    except NotAnnotations:
        return NO_CAPTIONS
    except CaptioningError:  # it may be the right file, and reading it will report the fault
        return SURE
    if fields.named(fields.CAPTION, [path.stem]):
        return SURE
    # A list of classes and a file of settings also read as pairs of a name and a text.
    if table.format == "lines" or (table.format == "json" and not _names_an_image(table)):
        return SURE if _CAPTIONS_NAME.search(path.name) else SOME_TEXT
    field = table.fields.captions[0]
    if fields.named(fields.CAPTION, field) or fields.plain(field[-1]) in ("text", "raw"):
        return SURE
    return LIKELY if fields.is_named_as_captions(field) else SOME_TEXT


def _names_an_image(table: RawTable) -> bool:
    """Whether the first row's image is a file name or a number."""
    name, _ = image_in(next(iter(table.rows)), table)
    return is_image_name(name) or name.isdecimal()


def _likeliest(folder: Path, paths: list[Path], certainty: Callable[[Path], int]) -> list[Path]:
    """Returns the files that most surely hold captions, with those of the other splits."""
    splits = {path: split_in(str(path.relative_to(folder))) for path in paths}
    if None not in splits.values() and len(set(splits.values())) == len(paths):
        return paths
    # A model's results also have a column called caption, and must not win by it.
    references = fields.narrow(filter(certainty, paths), lambda x: not _RESULTS_NAME.search(x.name))
    needed = max(map(certainty, references), default=NO_CAPTIONS)
    best = [path for path in paths if certainty(path) >= needed]
    covered = {splits[path] for path in best}
    if None not in covered:
        best += [path for path in references if splits[path] not in (None, *covered)]
    return sorted(best)


def _read_together(folder: Path, paths: list[Path], source: Source, parse: Parser) -> Dataset:
    """Reads shards, a single file, or one file for each split, as one data set."""
    if all(map(archives.kind_of, paths)):  # beside tars, Parquet files are only an index
        paths = fields.narrow(paths, lambda path: path.suffix != ".parquet")
        homes = (path.parent.relative_to(folder).parts for path in paths)
        sets = sorted({"/".join(x for x in home if not split_in(x)) for home in homes})
        if len(sets) > 1:
            raise CaptioningError(
                f"{folder} has several sets of shards, in {', '.join(sets[:6])}. Give the folder "
                "of the set to read."
            )
        return collect(archives.read_archives(folder, paths, source), source)
    if any("2017" in path.name for path in paths):  # COCO 2014 holds the same images
        paths = [path for path in paths if "2014" not in path.name]
    if len(paths) == 1:
        return _read_file(paths[0], source, parse)
    names = [str(path.relative_to(folder)) for path in paths]
    splits = list(map(split_in, names))
    if None in splits or len(set(splits)) < len(splits):
        raise CaptioningError(
            f"{folder} has several files that could be the annotations: {', '.join(names[:6])}. "
            "Give the one to read as the data."
        )
    parts = [_read_file(path, source, parse) for path in paths]
    dataset = Dataset(parts[0].format, folder, fields=parts[0].fields)
    for part, split in zip(parts, splits, strict=True):
        home = part.origin.parent.name
        if home.lower() in SPLIT_NAMES or part.origin.stem == "metadata":
            for example in part.examples:  # its names are relative to its own folder
                example.id = example.name = f"{home}/{example.name}"
        dataset.extend(part, split)
    return dataset

"""Which annotations in a folder to read, and the layouts that are spread over many files."""

import glob
import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from captioning.config.settings import Source
from captioning.data.dataset import SPLIT_NAMES, BoxFile, Dataset, split_in
from captioning.data.formats import archives, fields, read_table, read_text
from captioning.data.formats.fields import Fields, ImageFile, Row
from captioning.data.formats.records import collect
from captioning.data.images import IMAGE_FOLDER, find_files, is_image_name
from captioning.system import files
from captioning.system.errors import CaptioningError

Sidecars = dict[Path, dict[str, Path]]  # by picture, and then by field

_TABLE = r"[^/]*\.(csv|tsv|jsonl?|txt|xlsx)"
KNOWN_LAYOUTS = (  # the first that matches is read
    r"dataset_[^/]*\.json",
    r"(annotations/)?captions_[^/]*\.json",
    r"([^/]*/)?[^/]*\.token\.txt|[^/]*\.token",
    r"([^/]*/)?metadata\.(jsonl|csv)",
)
NOT_ANNOTATIONS = re.compile(
    r"~\$|readme|licen[cs]e|instances_|(dataset)?_(info|dict)|(state|sizes|.*_stats)\.json$|cache-",
    re.I,
)
SIDECARS = (".txt", ".TXT", ".caption")
_TEXT_SUFFIX = re.compile(r"\.(txt|list|lst|[a-z]{2})", re.I)  # the last is a language
_ROLE = re.compile(  # words by which a list of names and its captions differ
    r"(images?|imgs?|photos?|(file)?names?|files?|ids?|list|cap(tion)?s?|text)\d*|\d"
)


def read_path(path: Path, source: Source) -> Dataset:
    """A file, a folder, a zip of one, or a glob. Photographs are not looked for yet."""
    with files.limiting_depth(path):
        if path.suffix.lower() == ".zip" and path.is_file():
            path = files.unzipped(path, source.cache)
            if len(inner := list(path.iterdir())) == 1 and inner[0].is_dir():
                path = inner[0]
        if path.is_dir():
            return _read_folder(path, source)
        if path.is_file():
            return _read_file(path, source)
        if found := sorted(map(Path, glob.glob(str(path), recursive=True))):
            return _read_together(next(p for p in path.parents if p.is_dir()), found, source)
    raise CaptioningError(
        f"{path} does not exist. Check the path. Data is a folder, an annotation file, "
        "scenes, coco, coco-wide, a subset such as coco-5k, or hf://datasets/owner/name."
    )


def _read_file(path: Path, source: Source) -> Dataset:
    if _lists_names(path) and not source.delimiter:
        for folder in (path.parent, path.parent.parent):
            if captions := _parallel_files(list(find_files(folder, 1))).get(path):
                return _read_parallel(folder, {path: captions}, source)
        raise CaptioningError(
            f"{path} lists images, but has no captions. Put them in a file beside it, line for "
            f"line, called {path.name.partition('.')[0]}_captions.txt."
        )
    dataset = collect(read_table(path, source), source)
    boxes = []
    if dataset.format == "coco":
        boxes = [path.with_name(path.name.replace("captions", "instances"))]
    elif dataset.format == "karpathy":
        homes = sorted({example.name.rpartition("/")[0] for example in dataset.examples})
        boxes = [path.parent / "annotations" / f"instances_{home}.json" for home in homes]
    dataset.instances = [BoxFile(file) for file in boxes if file != path and file.is_file()]
    return dataset


def _read_folder(folder: Path, source: Source) -> Dataset:
    """Tries the layouts in turn. A sidecar is a text file with one picture's captions."""

    def matching(pattern: str, paths: list[Path]) -> list[Path]:
        wanted, start = re.compile(pattern, re.I), len(str(folder / "x")) - 1
        found = (p for p in paths if wanted.fullmatch(p.as_posix()[start:]))
        return sorted(path for path in found if not NOT_ANNOTATIONS.match(path.name))

    near = list(find_files(folder, 1, lambda name: not is_image_name(name)))
    for pattern in KNOWN_LAYOUTS:
        if found := matching(pattern, near):
            return _read_together(folder, found, source)
    every = list(find_files(folder))
    pictures = [path for path in every if is_image_name(path.name)]
    beside = {picture: {"caption": text} for picture in pictures if (text := _sidecar_of(picture))}
    sidecars = {found["caption"] for found in beside.values()}
    loose = [path for path in near if path not in sidecars]
    tables = matching(f"(annotations/)?{_TABLE}", loose)
    tables = tables or matching(f"({'|'.join(SPLIT_NAMES)})/{_TABLE}", loose)
    if beside and (not tables or 2 * len(sidecars) >= len(pictures)):
        return _read_sidecars(folder, {x: beside.get(x, {}) for x in pictures}, source)
    if groups := _parallel_files(near):
        return _read_parallel(folder, groups, source)
    shards = [path for path in matching(".*", every) if archives.kind_of(path)]
    if shards and (not tables or (len(shards) > 1 and len(pictures) < 10)):
        return _read_together(folder, shards, source)
    others = [path for path in every if path.suffix in SIDECARS and path not in sidecars]
    has_table = any(x.suffix != ".txt" or re.search("(?i)caption|annot", x.name) for x in tables)
    apart = {} if has_table else _sidecars_apart(folder, pictures, others)
    if 4 * len(apart) > len(pictures):
        return _read_sidecars(folder, apart, source)
    if not (has_table or pictures) and len(others) > 4:  # the pictures are elsewhere
        return _read_sidecars(folder, {x.with_suffix(""): {"caption": x} for x in others}, source)
    if tables := fields.narrow(tables, lambda path: not _lists_names(path)):
        return _read_together(folder, tables, source)
    raise CaptioningError(
        f"{folder} holds {'no captions' if pictures else 'no pictures and no captions'}. Give a "
        "folder with an annotation file or a .txt beside each picture, or the file itself."
    )


def _read_together(folder: Path, paths: list[Path], source: Source) -> Dataset:
    """Shards, one file, or a file for each split."""
    if all(map(archives.kind_of, paths)):  # beside tars, Parquet files are only an index
        paths = fields.narrow(paths, lambda path: path.suffix != ".parquet")
        homes = (path.parent.relative_to(folder).parts for path in paths)
        sets = sorted({"/".join(x for x in home if not split_in(x)) for home in homes})
        if len(sets) > 1:
            raise CaptioningError(
                f"{folder} has several sets of shards, in {', '.join(sets[:6])}. Add the folder "
                "of one to the path."
            )
        return collect(archives.read_archives(folder, paths, source), source)
    if any("2017" in path.name for path in paths):  # COCO 2014 holds the same images
        paths = [path for path in paths if "2014" not in path.name]
    if len(paths) == 1:
        return _read_file(paths[0], source)
    names = [str(path.relative_to(folder)) for path in paths]
    if None in (splits := list(map(split_in, names))) or len(set(splits)) < len(splits):
        raise CaptioningError(
            f"{folder} has several files that could be the annotations: {', '.join(names[:6])}. "
            "Give the one to read as the data."
        )
    parts = [_read_file(path, source) for path in paths]
    dataset = Dataset(parts[0].format, folder, fields=parts[0].fields)
    for part, split in zip(parts, splits, strict=True):
        home = part.origin.parent.name
        if home.lower() in SPLIT_NAMES or part.origin.stem == "metadata":
            for example in part.examples:  # its names start from its own folder
                example.id = example.name = f"{home}/{example.name}"
        dataset.extend(part, split)
    return dataset


def _sidecar_of(picture: Path) -> Path | None:
    names = (start + suffix for start in (picture.stem, picture.name) for suffix in SIDECARS)
    return next(filter(os.path.isfile, map(picture.with_name, names)), None)


def _sidecars_apart(top: Path, pictures: list[Path], texts: list[Path]) -> Sidecars:
    """Those in sister folders, whose names are the fields: text/a/1.txt is of images/a/1.jpg."""
    repeats = Counter(picture.stem for picture in pictures)

    def keys(path: Path) -> dict[tuple[str, ...], str]:
        """Its stem if no other picture has that, or else its path without each folder in turn."""
        stem = Path(path.stem).stem if is_image_name(path.stem) else path.stem
        homes = path.parent.parts[len(top.parts) :]
        if repeats[stem] < 2:
            return {(stem,): next((x for x in homes if x.lower() not in SPLIT_NAMES), "caption")}
        return {(*homes[:n], *homes[n + 1 :], stem): home for n, home in enumerate(homes)}

    index: dict[object, dict[str, Path]] = defaultdict(dict)
    for sidecar in texts:
        for key, home in keys(sidecar).items():
            if home.lower() not in SPLIT_NAMES and index[key].setdefault(home, sidecar) != sidecar:
                return {}  # two could be one picture's
    found = [(p, own, index[key]) for p in pictures for key, own in keys(p).items() if key in index]
    if any(repeats[picture.stem] > 1 for picture, _, _ in found):  # some may be masks
        found = fields.narrow(found, lambda x: IMAGE_FOLDER.fullmatch(x[1]))
    return {picture: by_folder for picture, _, by_folder in found}


def _read_sidecars(folder: Path, sidecars: Sidecars, source: Source) -> Dataset:
    """A text file for each picture, with a caption on each line."""
    rows = []
    for picture, by_field in sidecars.items():
        name = picture.relative_to(folder).as_posix()
        texts = {key: _lines(sidecar, source) for key, sidecar in by_field.items()}
        image = ImageFile(name, picture) if is_image_name(name) else name
        split = SPLIT_NAMES.get(name.partition("/")[0].lower())
        rows.append(Row("", {"image": image, **texts}, split))
    default = Fields() if all(found.keys() <= {"caption"} for found in sidecars.values()) else None
    return collect(fields.table_of("sidecar", folder, rows, source, default), source)


def _lines(path: Path, source: Source) -> list[str]:
    return files.split_lines(read_text(path, source.encoding).rstrip())


def _head(path: Path) -> list[str]:
    """Only the suffixes of names matter here, and those are ASCII in any encoding."""
    with path.open("rb") as file:
        lines = file.read(4000).replace(b"\0", b"").decode("ascii", "ignore").splitlines()
    return [line for line in lines[:5] if line.strip()]


def _lists_names(path: Path) -> bool:
    head = _head(path)
    return bool(head) and all(is_image_name(x) and not re.search('[,;\t|{"]', x) for x in head)


def _parallel_files(paths: list[Path]) -> dict[Path, list[Path]]:
    """Each list of names with the files that are called like it: train.1.en by train_images.txt."""

    def subject(path: Path) -> list[str]:
        words = re.split(r"[-_ ]", path.name.partition(".")[0].lower())
        return [word for word in words if not _ROLE.fullmatch(word)]

    def names_an_image(path: Path) -> bool:
        return any(map(is_image_name, re.split(r'[\s,;|#"]', " ".join(_head(path)))))

    texts = sorted(path for path in paths if _TEXT_SUFFIX.fullmatch(path.suffix))[:200]
    prose = [path for path in texts if not names_an_image(path)]
    pairs = {x: [p for p in prose if subject(p) == subject(x)] for x in filter(_lists_names, texts)}
    return {names: captions for names, captions in pairs.items() if captions}


def _read_parallel(folder: Path, found: dict[Path, list[Path]], source: Source) -> Dataset:
    """Line for line, as in Multi30k. A file's suffix, which may be a language, is its field."""
    kinds = sorted({path.suffix[1:] for paths in found.values() for path in paths})
    if (kind := source.caption_column or (kinds[0] if len(kinds) == 1 else "")) not in kinds:
        raise CaptioningError(
            f"{folder} has captions in files that end in {', '.join(kinds)}. Choose one, as in "
            f"--caption-column {kinds[-1]}."
        )
    rows = []
    for listing, path in ((x, p) for x in found for p in found[x] if p.suffix[1:] == kind):
        if len(names := _lines(listing, source)) != len(captions := _lines(path, source)):
            raise CaptioningError(
                f"{path} has {len(captions):,} lines and {listing} has {len(names):,}. "
                "Give each name one line of captions, in the same order."
            )
        rows += [
            Row(f"{path.name}, line {n}", {"image": name, kind: caption}, split_in(listing.name))
            for n, (name, caption) in enumerate(zip(names, captions, strict=True), 1)
            if name.strip() or caption.strip()
        ]
    table = fields.table_of("parallel", folder, rows, source, Fields(captions=((kind,),)))
    return collect(table, source)

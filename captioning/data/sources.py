"""Loads the data set that `--data` names."""

import os
from pathlib import Path

from captioning.config.settings import Source, flag
from captioning.data import coco, scenes
from captioning.data.dataset import Dataset
from captioning.data.formats.folders import read_path
from captioning.data.images import is_image_name
from captioning.data.locate import locate
from captioning.data.screening import mark_copies
from captioning.system import files, hub
from captioning.system.console import log, printable
from captioning.system.errors import CaptioningError

READING = ("images", "image_column", "caption_column", "split_column", "delimiter", "encoding")


def is_built_in(data: str) -> bool:
    return data == "scenes" or coco.NAME.fullmatch(data) is not None


def is_named(data: str) -> bool:
    """Whether `data` is a built-in name or a Hub address. A folder called coco is ./coco."""
    return is_built_in(data) or hub.is_address(data)


def absolute(data: str) -> str:
    """Returns a value of `--data` that means the same from any working folder."""
    return data if is_named(data) else os.path.abspath(os.path.expanduser(data))


def load_dataset(source: Source, train_images: int | None = None) -> Dataset:
    """Reads the annotations, finds the photographs, and makes the splits."""
    every = [absolute(data) for data in (source.data, *source.more_data)]
    twice = [data for data in every if every.count(data) > 1]
    if twice:
        raise CaptioningError(f"{twice[0]} is given twice. Leave it out of --more-data.")
    dataset = _load_one(source)
    if not source.whole_splits:
        dataset.shrink_splits(source)
    for number, data in enumerate(source.more_data, 2):
        # Ids are numbered by the set's place in the list, so they stay the same if it moves.
        added = Source(
            data=data,
            cache=source.cache,
            keep_copies=source.keep_copies,
            copy_rule=source.copy_rule,
        )
        dataset.add(_load_one(added, added=True), f"set{number}/")
    if train_images:
        dataset.keep("train", train_images, "--train-images")
    return dataset


def _load_one(source: Source, added: bool = False) -> Dataset:
    """Loads one data set. `added` says that it comes from --more-data."""
    cache = files.cache_folder(source.cache)
    if source.data == "coco-wide":
        return coco.load_wide(cache / "coco-wide")
    if name := coco.NAME.fullmatch(source.data):
        return coco.load_2017(cache / "coco", name, source)
    dataset = read_annotations(source, scenes.ensure(cache) if source.data == "scenes" else None)
    locate(dataset, source)
    if not any(example.path for example in dataset.examples):
        _report_no_photographs(dataset)
    if not (dataset.split("val") and dataset.split("test")):
        mark_copies(dataset, source)
    dataset.complete_splits(source, added)
    return dataset


def _report_no_photographs(dataset: Dataset) -> None:
    """Raises if the names are plainly not files, and otherwise warns that none was found."""
    origin, names = dataset.origin, [example.name for example in dataset.examples]
    by_id = dataset.format == "blip" and dataset.fields["image"] == "image_id"
    if by_id and all(map(str.isdecimal, names)):
        raise CaptioningError(
            f"{origin} looks like a results file: its ids match no photograph. Score it with "
            "`captioning score`, or give the photographs' folder as --images."
        )
    text = (
        f"{origin}: no photograph was found, by names such as {names[0][:80]!r}. If they are "
        f"elsewhere, give their folder as --images. If {dataset.fields['image']!r} is the wrong "
        "field, name the right one with --image-column, or add a column of file names."
    )
    if all(" " in name and not is_image_name(name) for name in names):
        raise CaptioningError(text)
    log.warning("%s", text)


def report_reading(source: Source, dataset: Dataset) -> None:
    """Logs what was read, and warns of the settings that had no effect."""
    log.info("%s", printable(dataset.description()))
    unused = [] if dataset.format in ("table", "lines") else ["delimiter"]
    for name in READING if coco.NAME.fullmatch(source.data) else unused:
        if getattr(source, name):
            log.warning("%s does nothing here: %s has no use for it.", flag(name), source.data)


def read_annotations(source: Source, path: Path | None = None) -> Dataset:
    """Reads the annotations of `source`, or those at `path`, without looking for photographs."""
    if path is None:
        path = hub.fetch_dataset(source.data) if hub.is_address(source.data) else Path(source.data)
    path = path.expanduser().absolute()
    dataset = read_path(path, source)
    if not dataset.examples:
        raise CaptioningError(f"{path} names no image. Add rows of image names and captions.")
    return dataset

"""From the value of `--data` to a `Dataset`."""

import re
from pathlib import Path

from captioning.config.options import Source, flag
from captioning.data import download, scenes
from captioning.data.dataset import Dataset
from captioning.data.formats import read_file
from captioning.data.formats.folders import read_folder
from captioning.data.locate import locate
from captioning.system import files, hub
from captioning.system.console import log
from captioning.system.errors import CaptioningError

COCO = re.compile(r"coco(?:-(\d+(?:\.\d+)?(?=k)|\d+)(k?))?")
COCO_HELD_OUT = 1000  # validation images, and test images, of every subset


def is_named(data: str) -> bool:
    """These names are never paths. A folder called coco is given as ./coco."""
    return data == "scenes" or hub.is_address(data) or COCO.fullmatch(data) is not None


def load_dataset(source: Source, train_images: int | None = None) -> Dataset:
    """Read the annotations, find the photographs, and make the splits. No photograph is opened."""
    cache = files.cache_folder(source.cache)
    if match := COCO.fullmatch(source.data):
        dataset = _official_coco(cache / "coco", match)
    else:
        drawn = source.data == "scenes"
        dataset = read_annotations(source, scenes.ensure(cache) if drawn else None)
        locate(dataset, Path(source.images).expanduser().absolute() if source.images else None)
        dataset.complete_splits()
        dataset.uses |= {"images"}
    if train_images:
        dataset.keep("train", train_images, "--train-images")
    return dataset


def warn_of_unused_settings(source: Source, dataset: Dataset) -> None:
    for name in ("images", "image_column", "caption_column", "delimiter", "encoding"):
        if getattr(source, name) and name not in dataset.uses:
            log.warning(
                "%s does nothing here: %s is read in the %s format, which has no use for it.",
                *(flag(name), source.data, dataset.format),
            )


def read_annotations(source: Source, path: Path | None = None) -> Dataset:
    if path is None:
        path = hub.fetch_dataset(source.data) if hub.is_address(source.data) else Path(source.data)
    if not (path := path.expanduser().absolute()).exists():
        raise CaptioningError(
            f"{path} does not exist. Check the path. Data is a folder, an annotation file, "
            "scenes, coco, a subset such as coco-5k, or hf://datasets/owner/name."
        )
    dataset = read_folder(path, source) if path.is_dir() else read_file(path, source)
    if not dataset.examples:
        raise CaptioningError(f"{path} names no image. Add rows of image names and captions.")
    dataset.uses |= {"encoding"}
    return dataset


def _official_coco(folder: Path, name: re.Match[str]) -> Dataset:
    count = round(float(name[1]) * (1000 if name[2] else 1)) if name[1] else None
    if count == 0:
        raise CaptioningError(f"{name[0]} would have no training images. Try coco-1k.")
    download.coco_annotations(folder)
    dataset = read_folder(folder, Source())
    for example in dataset.examples:
        place = f"{example.split}2017/{Path(example.name).name}"
        example.path, example.url = folder / place, download.coco_url(place)
    dataset.complete_splits()
    if count:
        dataset.keep("train", count, name[0])
        dataset.keep("val", min(COCO_HELD_OUT, len(dataset.split("val"))), name[0])
        dataset.keep("test", min(COCO_HELD_OUT, len(dataset.split("test"))), name[0])
    return dataset

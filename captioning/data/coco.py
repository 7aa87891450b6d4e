"""The COCO data sets that download themselves: coco, subsets such as coco-5k, and coco-wide.

coco-wide is 8,800 images of val2014, which coco_wide.csv lists. For 2,169 of its training images
COCO's id is not known, so the list identifies them by a hash of their captions, the `fingerprint`.
Those images keep the list's own ids, above 1,000,000, because subsets are chosen by id and must be
the same for a download as for a local copy.
"""

import csv
import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from captioning.config.settings import Source
from captioning.data import download
from captioning.data.dataset import Dataset, Skip, sizes_asked
from captioning.data.formats.folders import read_path
from captioning.system import files
from captioning.system.errors import CaptioningError

NAME = re.compile(r"coco(?:-wide|-(?P<images>\d+)|-(?P<thousands>\d+(?:\.\d+)?)k)?")
HELD_OUT = 1000  # every subset has this many validation images, and as many test images
FILES_2017 = ("instances_val2017.json", "captions_train2017.json", "captions_val2017.json")
WIDE_LIST = Path(__file__).with_name("coco_wide.csv")
WIDE_SIDE = 224


def load_2017(folder: Path, name: re.Match[str], source: Source) -> Dataset:
    """Loads train2017, or as many of its images as `name` says, with val2017 for val and test."""
    count = round(float(name["images"] or 0) + 1000 * float(name["thousands"] or 0))
    if not count and name[0] != "coco":
        raise CaptioningError(f"{name[0]} would have no training images. Try coco-1k.")
    with FileLock(folder / ".annotations.lock"):
        if not all((folder / "annotations" / file).exists() for file in FILES_2017):
            with download.annotations(folder, 2017) as archive:
                for member in (f"annotations/{file}" for file in FILES_2017):
                    with (
                        archive.open(member) as content,
                        files.atomic(folder / member) as temporary,
                        temporary.open("wb") as target,
                    ):
                        shutil.copyfileobj(content, target)
    dataset = read_path(folder, Source())
    for example in dataset.examples:
        place = f"{example.split}2017/{Path(example.name).name}"
        example.path, example.url = folder / place, download.coco_url(place)
    dataset.complete_splits(source)
    if count:
        dataset.keep("train", count, name[0])
        for split, asked in sizes_asked(source).items():
            if not asked:
                dataset.keep(split, min(HELD_OUT, len(dataset.split(split))), name[0])
    return dataset


def wide_list() -> list[dict[str, str]]:
    return list(csv.DictReader(WIDE_LIST.read_text(encoding="ascii").splitlines()))


def load_wide(folder: Path) -> Dataset:
    """Loads coco-wide. It is stored in Karpathy's layout, so `folder` also works as --data."""
    listed = wide_list()
    with FileLock(folder / ".annotations.lock"):
        if not (folder / "dataset_coco.json").exists():
            with download.annotations(folder, 2014) as archive:
                with archive.open("annotations/instances_val2014.json") as file:
                    boxes = _wide_boxes(listed, json.load(file, object_hook=_without_mask))
                with archive.open("annotations/captions_val2014.json") as file:
                    images = _wide_images(listed, json.load(file))
                files.write_json(folder / "annotations" / "instances_val2014.json", boxes, None)
                files.write_json(folder / "dataset_coco.json", {"images": images}, None)
    dataset = read_path(folder, Source())
    dataset.origin = folder
    for example in dataset.examples:
        example.path, example.url = folder / example.name, download.coco_url(example.name)
        example.squash_to = WIDE_SIDE
    lost = {int(row["id"]) for row in listed} - {example.id for example in dataset.examples}
    dataset.skipped += [Skip(f"image {n}", "no image of val2014 matches it") for n in sorted(lost)]
    return dataset


def fingerprint(captions: Iterable[str]) -> str:
    """Returns a hash of an image's captions that ignores order, case, spacing and punctuation."""
    letters = sorted(re.findall("[a-z]", "".join(captions).lower()))
    return hashlib.sha256("".join(letters).encode()).hexdigest()[:12]


def _wide_images(listed: list[dict[str, str]], official: dict[str, Any]) -> list[dict[str, Any]]:
    """Finds the listed images in COCO's captions file. A caption with a line break becomes two."""
    names = {image["id"]: image["file_name"] for image in official["images"]}
    captions: dict[Any, list[str]] = defaultdict(list)
    for annotation in official["annotations"]:
        captions[annotation["image_id"]] += filter(str.strip, annotation["caption"].splitlines())
    by_fingerprint = {fingerprint(texts): image for image, texts in captions.items()}
    images = []
    for row in listed:
        image = by_fingerprint.get(row["fingerprint"]) if row["fingerprint"] else int(row["id"])
        if image in names:
            entry = {"cocoid": int(row["id"]), "filepath": "val2014", "filename": names[image]}
            sentences = [{"raw": text} for text in captions[image]]
            images.append(entry | {"split": row["split"], "sentences": sentences})
    return images


def _wide_boxes(listed: list[dict[str, str]], official: dict[str, Any]) -> dict[str, Any]:
    """Returns the listed images' boxes, in the original photographs' pixels, without crowds."""
    ids = {int(row["id"]) for row in listed}
    boxes = [box for box in official["annotations"] if box["image_id"] in ids]
    return {
        "images": [image for image in official["images"] if image["id"] in ids],
        "annotations": [box for box in boxes if not box["iscrowd"]],
        "categories": official["categories"],
    }


def _without_mask(entry: dict[str, Any]) -> dict[str, Any]:
    """Drops an object's mask while the JSON is parsed. Masks would take most of the memory."""
    entry.pop("segmentation", None)
    return entry

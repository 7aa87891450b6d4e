"""Keeps each result file to one data set and one recipe.

Every stored result records its conditions: a hash of its photographs and captions, and all of its
settings, including those that were left to their defaults. Before a script adds to a result file,
it works out what the conditions of the stored results would be if they were trained again now.
If they differ, then the data or a default has changed, and new results must go elsewhere.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from captioning import CaptioningError, Config
from captioning.config.settings import OPERATIONAL, TABLE, Settings, Source, flag
from captioning.data import coco
from captioning.data.dataset import Dataset
from captioning.data.screening import usable_photos
from captioning.data.sources import is_built_in, load_dataset
from captioning.runs import migrations
from captioning.runs.folder import Run, provenance
from captioning.system.console import log
from captioning.training import preparation
from captioning.training.conflicts import unused_settings

READING = tuple(vars(Source()))  # the data's hash stands for these settings


class Conditions(TypedDict):
    format_version: int  # of the settings, so that a later release can tell what they meant
    data: str
    settings: dict[str, Any]


def of_run(run: Run) -> Conditions:
    """Returns the conditions that `run` was trained under."""
    return _conditions(run.provenance()["data"], run.settings())


def of_configs(configs: Iterable[Config]) -> list[Conditions]:
    """Returns the conditions that each config would be trained under now. Nothing is trained."""
    read = functools.cache(_read_data)
    found = []
    for config in configs:
        log.info("Checking a stored result against the present data and defaults.")
        source = Source(**{name: x for name, x in config.typed.items() if name in READING})
        dataset, data = read(source, config.train_images)
        found.append(_conditions(data, preparation.choose_settings(config, dataset, config.init)))
    return found


def _read_data(source: Source, train_images: int | None) -> tuple[Dataset, str]:
    """Returns the data set, and the hash that a run would record of it."""
    dataset = load_dataset(source, train_images)
    photos = usable_photos(dataset, preparation.SPLITS, source)
    records = ([p.example.id, p.example.split, p.example.captions, p.key] for p in photos)
    return dataset, provenance(records, "", torch.device("cpu"))["data"]


def _conditions(data: str, settings: Settings) -> Conditions:
    kept = sorted(TABLE.keys() - OPERATIONAL - set(READING))
    values = asdict(settings)
    return {
        "format_version": migrations.FORMAT_VERSION,
        "data": data,
        "settings": {name: values[name] for name in kept},
    }


def _settings(conditions: Conditions) -> Settings:
    """Reads stored settings as a run folder's are read.

    So a setting that was added later gets the value that stands for the behaviour before it.
    """
    record: dict[str, Any] = {
        "format_version": conditions["format_version"],
        "config": asdict(Source()) | conditions["settings"],
    }
    migrations.upgrade(record, {}, Path())
    return Settings(**{name: x for name, x in record["config"].items() if name in TABLE})


def changes(pairs: Iterable[tuple[Conditions, Conditions]]) -> list[str]:
    """Describes each way in which the conditions differ, over pairs of (stored, present) ones."""
    found = []
    for stored, present in pairs:
        if stored["data"] != present["data"]:
            found.append("other photographs or captions")
        then, now = _settings(stored), _settings(present)
        # Each machine chooses its own precision, which changes the rounding and not the recipe.
        ignored = {"seed", "precision", *unused_settings(now)}
        for name, (old, new) in then.differences(now).items():
            if name not in ignored:
                found.append(f"{flag(name)} {old}, which is now {new}")
    return list(dict.fromkeys(found))


def refuse_changes(place: Path, found: list[str], remedy: str) -> None:
    """Raises if `changes` found any between the results stored at `place` and new ones."""
    if found:
        raise CaptioningError(
            f"The results in {place} were made with {'; '.join(found)}. A result file holds one "
            f"data set and one recipe, so nothing was added. {remedy}"
        )


@dataclass(frozen=True)
class PublishedData:
    """A data set whose name stands beside committed results, known by the images of its splits."""

    name: str
    digests: Callable[[], dict[str, str]]  # for each split, the `digest` of its images' ids

    def require(self, data: str, remedy: str) -> None:
        """Raises unless `data` has this set's images, each in its own split."""
        if data == self.name and is_built_in(data):
            return
        dataset, expected = load_dataset(Source(data=data)), self.digests()
        for split in reversed(preparation.SPLITS):
            if digest(example.id for example in dataset.split(split)) != expected[split]:
                raise CaptioningError(
                    f"{data} has other {split} images than {self.name}, so its scores cannot join "
                    f"the committed results. {remedy}"
                )


def digest(ids: Iterable[object]) -> str:
    """Returns a hash of some images' ids that does not depend on their order."""
    return hashlib.sha256("\n".join(sorted(set(map(str, ids)))).encode()).hexdigest()[:16]


def _coco_wide_digests() -> dict[str, str]:
    listed = coco.wide_list()
    return {
        split: digest(row["id"] for row in listed if row["split"] == split)
        for split in preparation.SPLITS
    }


COCO_WIDE = PublishedData("coco-wide", _coco_wide_digests)

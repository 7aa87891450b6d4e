"""Arms, seeds and sizes as a list of runs, checked before any starts."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from captioning.config.options import Config
from captioning.config.settings import Source
from captioning.data.sources import load_dataset
from captioning.runs import naming
from captioning.runs.folder import Run
from captioning.runs.formats import FORMAT_VERSION, with_released_defaults, with_released_tiles
from captioning.system.errors import CaptioningError
from captioning.training import planning

MAX_SEEDS = 100


class Job(NamedTuple):
    arm: str
    config: Config
    run: Run

    @property
    def state(self) -> str:
        if self.run.finished:
            return "finished"
        return "to resume" if self.run.config_file.exists() else "to train"


def plan(
    arms: Mapping[str, Config], seeds: Iterable[int], sizes: Sequence[int], out: Path
) -> list[Job]:
    """All arms of a seed come before the next seed."""
    if len(seeds := list(dict.fromkeys(itertools.islice(seeds, MAX_SEEDS + 1)))) > MAX_SEEDS:
        raise CaptioningError(
            f"--seeds asks for more than the limit of {MAX_SEEDS} seeds. One number is how many "
            "seeds to run: for a single seed of your choice, give --seeds 1 --seed N."
        )
    if not seeds or not arms:
        raise CaptioningError("There is nothing to train. Give --seeds 1 or more, and an arm.")
    arms = _tidied(arms)
    wholes = _training_images(arms, sizes)
    jobs: dict[Path, Job] = {}
    for seed in seeds:
        for size in sorted(set(sizes)) or [0]:
            for name, arm in arms.items():
                count = (
                    None if (size or arm.train_images) == wholes[name] else size or arm.train_images
                )
                config = replace(arm, seed=arm.seed + seed, train_images=count, out=None)
                folder = out / naming.default_folder(config).name
                if same := jobs.get(folder):  # some settings, such as paths, name no folder
                    if replace(same.config, out=None) == config:
                        raise CaptioningError(
                            f"The arms {name} and {same.arm} are the same. Leave one out."
                        )
                    folder = folder.with_name(f"{folder.name}-{naming.safe(name)}")
                jobs[folder] = Job(name, replace(config, out=str(folder)), Run(folder))
    oldest = min(job.run.version for job in jobs.values())  # all arms must share their defaults
    old = {
        (arm, c.train_images): run for arm, c, run in jobs.values() if run.version < FORMAT_VERSION
    }
    planned = []
    for name, config, run in jobs.values():
        if sibling := old.get((name, config.train_images)):
            config = with_released_tiles(config, sibling.version, sibling.settings())
        images = config.train_images or wholes[name]
        planned.append(Job(name, with_released_defaults(config, oldest, images), run))
    return planned


def what_is_left(jobs: Sequence[Job]) -> str:
    """With a time, once each waiting run has a finished one of its arm and size to go by."""
    seconds: dict[tuple[str, int | None], list[float]] = {}
    waiting = []
    for arm, config, run in jobs:
        alike = seconds.setdefault((arm, config.train_images), [])
        if run.finished:
            alike.append(run.summary()["seconds"])
        else:
            waiting.append(alike)
    text = f"{len(waiting)} of {len(jobs)} runs are left"
    if not waiting or not all(waiting):
        return f"{text}."
    minutes = math.ceil(sum(map(statistics.mean, waiting)) / 60)
    return f"{text}: about {minutes} min of training steps in all, going by the finished ones."


def _tidied(arms: Mapping[str, Config]) -> dict[str, Config]:
    """A flag for all arms is worth a warning only if none of them uses it."""
    unused = {name: planning.unused_in(arm) for name, arm in arms.items()}
    tidy = {}
    for name, arm in arms.items():
        used_by_another = {
            setting
            for setting in unused[name]
            for other, config in arms.items()
            if setting not in unused[other] and getattr(config, setting) == getattr(arm, setting)
        }
        tidy[name] = planning.tidied(arm, quiet=used_by_another)
    return tidy


def _training_images(arms: Mapping[str, Config], sizes: Sequence[int]) -> dict[str, int]:
    """How many each arm's data has. All must have enough, and the same test split."""
    load = functools.cache(load_dataset)
    wholes, tests = {}, {}
    for name, arm in arms.items():
        dataset = load(Source(**{f.name: getattr(arm, f.name) for f in fields(Source)}))
        wholes[name] = len(dataset.split("train"))
        replace(dataset).keep("train", max(sizes, default=0), "--sizes")  # which refuses too many
        tests[name] = {str(example.id): example.captions for example in dataset.split("test")}
        if tests[name] != tests[first := next(iter(arms))]:
            raise CaptioningError(
                f"The arms {first} and {name} have different test images, so their scores could "
                "not be compared. Give --data to all arms, outside their quotes."
            )
    return wholes

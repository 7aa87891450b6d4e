"""Turns arms, seeds and training sizes into a list of runs, and checks it before any starts."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from captioning.config.options import Config
from captioning.config.settings import Source
from captioning.data.sources import load_dataset
from captioning.runs import naming
from captioning.runs.folder import Run
from captioning.system import plugin_sources
from captioning.system.errors import CaptioningError
from captioning.training import planning

MAX_SEEDS = 100


class Job(NamedTuple):
    """One run of a comparison."""

    arm: str
    config: Config
    run: Run

    @property
    def state(self) -> str:
        if self.run.finished:
            return "finished"
        return "to resume" if self.run.config_file.exists() else "to train"

    @property
    def entry(self) -> dict[str, Any]:
        """What the comparison's list of runs records of this one."""
        return {
            "folder": self.run.folder.name,
            "arm": self.arm,
            "seed": self.config.seed,
            "train_images": self.config.train_images,
        }


def plan(
    arms: Mapping[str, Config], seeds: Iterable[int], sizes: Sequence[int], out: Path
) -> list[Job]:
    """Lists the runs seed by seed, so that a comparison that is stopped early has all its arms.

    Every run gets the default hyperparameters of the largest training size, so that the sizes
    differ in nothing but their data.
    """
    seeds = list(dict.fromkeys(itertools.islice(seeds, MAX_SEEDS + 1)))
    if len(seeds) > MAX_SEEDS:
        raise CaptioningError(
            f"--seeds asks for more than the limit of {MAX_SEEDS} seeds. One number is how many "
            "seeds to run: for a single seed of your choice, give --seeds 1 --seed N."
        )
    if not seeds or not arms:
        raise CaptioningError("There is nothing to train. Give --seeds 1 or more, and an arm.")
    plugin_sources.forget_edited()  # in a notebook, an earlier version may still be imported
    arms = _normalised(arms)
    available = _training_images(arms, sizes)
    counts = [
        (name, size or arm.train_images or available[name])
        for size in sorted(set(sizes)) or [0]
        for name, arm in arms.items()
    ]
    largest = max(count for _, count in counts)
    jobs: dict[Path, Job] = {}
    for seed, (name, count) in itertools.product(seeds, counts):
        config = arms[name].replace(
            seed=(arms[name].seed or 0) + seed,
            train_images=None if count == available[name] else count,
            recipe_images=arms[name].recipe_images or (None if count == largest else largest),
            out=None,
            arm=name,
        )
        folder = planning.default_folder(config, out)
        same = jobs.get(folder)
        if same:  # some settings, such as paths, do not show in a folder's name
            if planning.resolve(same.config.without("out")) == planning.resolve(config):
                raise CaptioningError(
                    f"The arms {name} and {same.arm} are the same. Leave one out."
                )
            folder = folder.with_name(f"{folder.name}-{naming.safe(name)}")
        jobs[folder] = Job(name, config.replace(out=folder), Run(folder))
    return list(jobs.values())


def what_is_left(jobs: Sequence[Job]) -> str:
    """Says how many runs are left to train.

    It also estimates their time, once each has a finished run of the same arm and size.
    """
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
    return f"{text}: about {minutes} min of training in all, judging by the finished ones."


def _normalised(arms: Mapping[str, Config]) -> dict[str, Config]:
    """Makes each arm's paths absolute, and drops the settings that it does not use.

    A flag that was given to all arms gets a warning only if none of them uses it.
    """
    used = {
        item
        for arm in arms.values()
        for item in arm.without(*planning.unused_in(arm)).typed.items()
    }
    return {
        name: planning.normalised(
            arm, quiet={k for k, value in arm.typed.items() if (k, value) in used}
        )
        for name, arm in arms.items()
    }


def _training_images(arms: Mapping[str, Config], sizes: Sequence[int]) -> dict[str, int]:
    """Returns the number of training images in each arm's data.

    Raises if an arm has too few for the largest of `sizes`, or if the arms' test splits differ.
    """
    load = functools.cache(load_dataset)
    available, tests = {}, {}
    for name, arm in arms.items():
        dataset = load(Source(**{k: x for k, x in arm.typed.items() if k in vars(Source())}))
        available[name] = len(dataset.split("train"))
        replace(dataset).keep("train", max(sizes, default=0), "--sizes")  # raises if too few
        tests[name] = {str(example.id): example.captions for example in dataset.split("test")}
        first = next(iter(arms))
        if tests[name] != tests[first]:
            raise CaptioningError(
                f"The arms {first} and {name} have different test images, so their scores could "
                "not be compared. Give --data once for all arms, and not inside an arm."
            )
    return available

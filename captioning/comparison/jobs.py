"""Arms, seeds and sizes as a list of runs, checked before any starts."""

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
    """All arms of a seed come before the next seed. Every run has the largest one's recipe."""
    if len(seeds := list(dict.fromkeys(itertools.islice(seeds, MAX_SEEDS + 1)))) > MAX_SEEDS:
        raise CaptioningError(
            f"--seeds asks for more than the limit of {MAX_SEEDS} seeds. One number is how many "
            "seeds to run: for a single seed of your choice, give --seeds 1 --seed N."
        )
    if not seeds or not arms:
        raise CaptioningError("There is nothing to train. Give --seeds 1 or more, and an arm.")
    arms = _normalised(arms)
    wholes = _training_images(arms, sizes)
    counts = [
        (name, size or arm.train_images or wholes[name])
        for size in sorted(set(sizes)) or [0]
        for name, arm in arms.items()
    ]
    largest = max(count for _, count in counts)
    jobs: dict[Path, Job] = {}
    for seed, (name, count) in itertools.product(seeds, counts):
        config = arms[name].replace(
            seed=(arms[name].seed or 0) + seed,
            train_images=None if count == wholes[name] else count,
            recipe_images=arms[name].recipe_images or (None if count == largest else largest),
            out=None,
        )
        folder = planning.default_folder(config, out)
        if same := jobs.get(folder):  # some settings, such as paths, name no folder
            if planning.resolve(same.config.without("out")) == planning.resolve(config):
                raise CaptioningError(
                    f"The arms {name} and {same.arm} are the same. Leave one out."
                )
            folder = folder.with_name(f"{folder.name}-{naming.safe(name)}")
        jobs[folder] = Job(name, config.replace(out=folder), Run(folder))
    return list(jobs.values())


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


def _normalised(arms: Mapping[str, Config]) -> dict[str, Config]:
    """A flag for all arms is worth a warning only if none of them uses it."""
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
    """How many each arm's data has. All must have enough, and the same test split."""
    load = functools.cache(load_dataset)
    wholes, tests = {}, {}
    for name, arm in arms.items():
        dataset = load(Source(**{k: x for k, x in arm.typed.items() if k in vars(Source())}))
        wholes[name] = len(dataset.split("train"))
        replace(dataset).keep("train", max(sizes, default=0), "--sizes")  # which refuses too many
        tests[name] = {str(example.id): example.captions for example in dataset.split("test")}
        if tests[name] != tests[first := next(iter(arms))]:
            raise CaptioningError(
                f"The arms {first} and {name} have different test images, so their scores could "
                "not be compared. Give --data to all arms, outside their quotes."
            )
    return wholes

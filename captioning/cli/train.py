"""`captioning train` and `captioning resume`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.config.options import Attention, Config, PresetName, WandbMode
from captioning.system.console import quoted, say, waiting


@dataclass(frozen=True)
class TrainFlags(Config):
    """Train a captioner, score it on the test split, and draw its attention.

    A setting left at None is chosen to suit the data. The same line again continues the run.
    """

    attention: Positional[Attention] = "soft"
    """soft: a weighted mean. hard: one cell. none and random: the two controls."""
    preset: PresetName = "default"
    """paper: the set-up of Xu et al. best: the strongest known. faithful: hard attention on
    tiles, where a word depends on its cell's box alone. Other flags go on top."""


def config_from(arguments: Sequence[str]) -> Config:
    usual = Config.from_preset(parse(TrainFlags, "train", arguments).preset).attention
    asked = parse(TrainFlags, "train", arguments, default=TrainFlags(usual))
    preset = TrainFlags(**asdict(Config.from_preset(asked.preset, asked.attention)))
    settings = asdict(parse(TrainFlags, "train", arguments, default=preset))
    del settings["preset"]
    return Config(**settings)


def run_train(arguments: Sequence[str]) -> None:
    config = config_from(arguments)
    with waiting("Starting PyTorch"):
        from captioning.training.pipeline import train

    show(train(config))


def show(summary: Mapping[str, Any]) -> None:
    from captioning.cli.evaluate import evaluation, stages
    from captioning.runs.folder import Run
    from captioning.system.plugins import is_plugin

    if os.environ.get("RANK", "0") == "0":
        run = quoted(summary["run"])
        plugged_in = any(map(is_plugin, Run(Path(summary["run"])).settings().parts))
        trust = " --trust" if plugged_in else ""
        say(evaluation(summary["test"]) + stages(summary))
        say("\nRun:      {run} (epoch {best_epoch} of {epochs} was best)".format_map(summary))
        say(f"Overlays: {Path(summary['run'], 'figures', 'overlays')}")
        say(f"Next:     captioning caption {run} PHOTO --overlay overlays{trust}")
        say("          captioning compare, with the same --data, for soft beside hard")


@dataclass(frozen=True)
class ResumeFlags:
    """Continue a run that was stopped, with the settings that it was started with."""

    run: Positional[str]
    """The run folder."""
    data: str | None = None
    """Where the run's data is now, if it has moved. It must be the same data."""
    images: str | None = None
    """Where its photographs are now."""
    device: str | None = None
    """Another device than the run's."""
    cache: str | None = None
    """Another cache folder than the run's."""
    wandb: WandbMode | None = None
    """Another W&B mode than the run's."""
    trust: bool = False
    """Import the plug-ins that the run names, which runs their code."""


def run_resume(arguments: Sequence[str]) -> None:
    flags = parse(ResumeFlags, "resume", arguments)
    with waiting("Starting PyTorch"):
        from captioning.training.pipeline import resume

    show(resume(**asdict(flags)))

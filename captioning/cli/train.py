"""`captioning train` and `captioning resume`."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.cli.help import train_help
from captioning.config.options import Config
from captioning.config.settings import Attention, WandbMode
from captioning.system.console import quoted, say, waiting


@dataclass(frozen=True)
class TrainFlags(Config):
    attention: Positional[Attention | None] = None


def config_from(arguments: Sequence[str]) -> Config:
    """Parses the flags of `captioning train`."""
    # Any other flag is replaced by its last mention, but that would silently drop a loss term.
    gathering = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    gathering.add_argument("--loss", nargs="*", action="extend")
    terms, others = gathering.parse_known_args(arguments)
    return Config(**asdict(parse(TrainFlags, "train", others)) | {"loss": terms.loss})


def run_train(arguments: Sequence[str]) -> None:
    if {"-h", "--help", "--help-all"} & set(arguments):
        print(train_help(everything="--help-all" in arguments), end="")
        return
    config = config_from(arguments)
    with waiting("Starting PyTorch"):
        from captioning.training.pipeline import train

    show(train(config))


def show(summary: Mapping[str, Any]) -> None:
    from captioning.cli.evaluate import evaluation
    from captioning.runs.folder import Run
    from captioning.system.plugins import is_plugin

    if os.environ.get("RANK", "0") == "0":
        run = quoted(summary["run"])
        settings = Run(Path(summary["run"])).settings()
        trust = " --trust" if any(map(is_plugin, settings.parts)) else ""
        say(f"Model: {settings.description}")
        say("\n".join([evaluation(summary["test"]), *_stage(summary), *_fine_tuning(summary)]))
        if summary.get("copies_left_out"):
            count = summary["copies_left_out"]
            say(f"Left out of training and validation, as duplicates of held-out images: {count:,}")
        say("\nRun:      {run} (epoch {best_epoch} of {epochs} was best)".format_map(summary))
        say(f"Overlays: {Path(summary['run'], 'figures', 'overlays')}")
        say(f"Next:     captioning caption {run} PHOTO --overlay overlays{trust}")
        if "start" in summary:
            say(f"          captioning export {run} FOLDER --onnx{trust}, to use it without torch")
        else:
            say("          captioning compare, with the same --data, for soft beside hard")


def _stage(summary: Mapping[str, Any]) -> list[str]:
    if summary.get("stage") == "reward":
        scores = "{val_cider:.1f}, from {likelihood_val_cider:.1f}".format_map(summary)
        return [f"Kept the self-critical stage: validation CIDEr {scores}"]
    if "stage" in summary:
        return [
            "Kept the model from before the self-critical stage, which did no better on validation"
        ]
    return []


def _fine_tuning(summary: Mapping[str, Any]) -> list[str]:
    """Captions before and after, whether it helped, and which model to use."""
    from captioning.cli.evaluate import score_line

    start = summary.get("start")
    if not start:
        return []
    lines = ["The starting model, on the same images", f"  {score_line(start['test'])}"]
    for example in start.get("examples", ()):
        lines += ["", example["image"]]
        for name in ("reference", "before", "after"):
            lines.append(f"  {name:<10} {' '.join(example[name].split())}")
    gain = start["gain"]
    if not gain["clear"]:
        finding = "there is no telling"
        advice = (
            "The new model did best on validation, but the test cannot confirm that. Read both "
            "models' captions, or train again with more --test-images."
        )
    elif gain["mean"] > 0:
        finding, advice = "it helped", "Use the new model."
    else:
        finding, advice = "it did harm", "Keep the starting model."
    if summary["best_epoch"] == 0:
        advice = "Keep the starting model: no epoch beat it on validation, so the run kept it."
    result = "Fine-tuning: {mean:+.1f} ± {margin:.1f} CIDEr".format_map(gain)
    return [*lines, "", f"{result}, so {finding}.", advice]


@dataclass(frozen=True)
class ResumeFlags:
    """Continue a run that was stopped, or train a run for more epochs."""

    run: Positional[str]
    """The run folder."""
    epochs: int | None = None
    """Train until the run has this many epochs in all, even if it has finished."""
    data: str | None = None
    """Where the run's data is now, if it has moved. It must be the same data."""
    more_data: tuple[str, ...] = ()
    """Where the data sets of --more-data are now. Give all of them, in the same order."""
    images: str | None = None
    """Where the run's photographs are now, if they have moved."""
    device: str | None = None
    """Go on with this device, in place of the one that the run was started with."""
    cache: str | None = None
    """Use this cache folder, in place of the one that the run was started with."""
    wandb: WandbMode | None = None
    """Log to W&B in this mode, in place of the one that the run was started with."""
    trust: bool = False
    """Import the plug-ins that the run names, which runs their code."""
    accept_edits: bool = False
    """Go on although a plug-in's code has changed. The run records that it mixes two versions."""


def run_resume(arguments: Sequence[str]) -> None:
    flags = parse(ResumeFlags, "resume", arguments)
    with waiting("Starting PyTorch"):
        from captioning.training.pipeline import resume

    show(resume(**asdict(flags)))

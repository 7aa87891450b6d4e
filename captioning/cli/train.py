"""`captioning train` and `captioning resume`."""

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
    return Config(**asdict(parse(TrainFlags, "train", arguments)))


def run_train(arguments: Sequence[str]) -> None:
    if asked := {"-h", "--help", "--help-all"} & set(arguments):
        print(train_help(everything="--help-all" in asked), end="")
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
        if copies := summary.get("copies_left_out"):
            say(f"Left out of training and validation, as copies of held-out images: {copies:,}")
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
        return ["Kept the likelihood's stage: the self-critical one did not beat it on validation"]
    return []


def _fine_tuning(summary: Mapping[str, Any]) -> list[str]:
    """Captions before and after, whether it helped, and which model to use."""
    from captioning.cli.evaluate import score_line

    if not (start := summary.get("start")):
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
    """Continue a run that was stopped, with the settings that it was started with."""

    run: Positional[str]
    """The run folder."""
    data: str | None = None
    """Where the run's data is now, if it has moved. It must be the same data."""
    more_data: tuple[str, ...] = ()
    """Where its added data sets are now, all of them and in the same order."""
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

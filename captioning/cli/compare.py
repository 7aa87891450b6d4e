"""`captioning compare` and `captioning report`."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import tyro
from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.cli.train import config_from
from captioning.config.options import Config
from captioning.config.settings import Attention
from captioning.system.console import log, say
from captioning.system.errors import CaptioningError

KINDS = get_args(Attention)


@dataclass(frozen=True)
class CompareFlags:
    """Train what is missing, seed by seed, and report on it all.

    Any other flag of `captioning train`, such as --data or --epochs, goes to every run.
    """

    seeds: list[int] = field(default_factory=lambda: [1])
    """How many seeds, counted from 0; or, if several numbers are given, the seeds themselves."""
    sizes: list[int] = field(default_factory=list)
    """Numbers of training images; else all of them. Each subset lies inside the larger ones."""
    arms: list[str] = field(default_factory=lambda: list(KINDS))
    """Each is soft, hard, none or random, with any flags and a name: "dot=hard --score dot"."""
    arm: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """One more arm, beside those of --arms. May be repeated."""
    baseline: str | None = None
    """Compare every other arm with the one of this name."""
    split: Literal["val", "test"] = "test"
    """The split to report on. Use val while you choose between models, and test at the end."""
    jobs: int | None = None
    """Runs side by side, which share the cores; else one for each core of a CPU, up to four."""
    out: Path = Path("runs")
    """The folder for the runs and the report."""
    dry_run: bool = False
    """Only list the runs, and say how many are left."""


def read_arms(texts: Sequence[str], common: Sequence[str]) -> dict[str, Config]:
    from captioning.training.planning import label_of, unused_in

    arms = {}
    for text in texts:
        named = re.match(r"((?:(?!^-| -)[^=])+)=", text)  # an = among the flags names nothing
        try:
            words = shlex.split(text[named.end() :] if named else text)
        except ValueError:
            words = []
        if not words or not (words[0] in KINDS or words[0].startswith("--")):
            raise CaptioningError(
                f"{text!r} is not an arm. Give one of {', '.join(KINDS)}, with any flags and a "
                'name, as in "dot=hard --score dot".'
            )
        kind, *own = words if words[0] in KINDS else ["soft", *words]
        config = config_from([kind, *common, *own])
        alone = config_from([kind, *own]).without(*unused_in(config))
        if (name := named[1] if named else label_of(alone)) in arms:
            raise CaptioningError(f'Two arms are called {name}. Name one, as in "mine={kind} ...".')
        arms[name] = config
    return arms


def run_compare(arguments: Sequence[str]) -> None:
    flags, common = tyro.cli(
        CompareFlags, args=arguments, return_unknown_args=True, prog="captioning compare"
    )
    if flags.jobs is not None and flags.jobs < 1:
        raise CaptioningError(f"--jobs cannot be {flags.jobs}. Give a number of at least 1.")
    log.info("Planning the runs.")
    arms = read_arms([*dict.fromkeys(flags.arms), *flags.arm], common)
    if flags.baseline and flags.baseline not in arms:
        raise CaptioningError(
            f"--baseline {flags.baseline} is not among the arms. Choose from: {', '.join(arms)}."
        )
    from captioning.comparison import running
    from captioning.comparison.jobs import plan, what_is_left

    seeds = flags.seeds if len(flags.seeds) > 1 else range(sum(flags.seeds))
    jobs = plan(arms, seeds, flags.sizes, flags.out)
    for job in jobs:
        say(f"{job.state:<10}{job.run.folder}", aside=not flags.dry_run)
    say(what_is_left(jobs), aside=not flags.dry_run)
    if not flags.dry_run:
        running.compare(jobs, flags.jobs, flags.baseline, flags.split)


@dataclass(frozen=True)
class ReportFlags:
    """Compare finished runs on one data set. Runs that differ in the seed alone are pooled."""

    runs: Positional[list[str]]
    """Run folders. NAME=RUN names its arm, and runs with one name are pooled."""
    out: str = "report.html"
    """The page. Its tables and plots also go into a folder beside it, for papers."""
    baseline: str | None = None
    """Compare every other arm with this one: its name, or a run's folder."""
    readouts: list[str] = field(default_factory=list)
    """Also show each model under these read-outs, as arms of their own: expected, marginal, ..."""
    split: Literal["val", "test"] = "test"
    """The split to report on. Use val while you choose between models, and test at the end."""
    trust: bool = False
    """Import the plug-ins that the runs name, which runs their code. --split val and --readouts
    need this, as they load the models."""


def _name_and_folder(text: str) -> tuple[str, str]:
    """Splits NAME=RUN. Either part may hold "=", so the split is where a folder exists."""
    if os.path.exists(text) or "=" not in text:
        return "", text
    splits = [
        (text[: x.start()], os.path.expanduser(text[x.end() :])) for x in re.finditer("=", text)
    ]
    return next((pair for pair in splits if os.path.exists(pair[1])), splits[0])


def run_report(arguments: Sequence[str]) -> None:
    flags = parse(ReportFlags, "report", arguments)
    from captioning.comparison.folders import files_folder
    from captioning.comparison.report import report

    given = [_name_and_folder(text) for text in flags.runs]
    study = report(
        [folder for _, folder in given],
        flags.out,
        names={folder: name for name, folder in given if name},
        baseline=flags.baseline,
        readouts=flags.readouts,
        split=flags.split,
        trust=flags.trust,
    )
    say(study["text"])
    say(f"\nReport: {flags.out}")
    say(f"Tables and plots for a paper: {files_folder(Path(flags.out))}")

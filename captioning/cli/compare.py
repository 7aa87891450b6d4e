"""`captioning compare` and `captioning report`."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, get_args

import regex
import tyro
from tyro.conf import Positional, arg

from captioning.cli.flags import parse
from captioning.cli.train import config_from
from captioning.config.options import Config
from captioning.config.settings import Attention
from captioning.system.console import log, say
from captioning.system.errors import CaptioningError

KINDS = get_args(Attention)
# Matches what shlex takes as quoted, or else the bracketed `arguments` of an unquoted plug-in.
QUOTED_OR_ARGUMENTS = regex.compile(
    r"""
    (?P<quoted> '[^']*' | "(?: \\. | [^"\\] )*" | \\. )
    | (?<= :[\w.]+ ) (?P<arguments> \( (?: (?&quoted) | [^()'"\\] | (?&arguments) )*+ \) )
    """,
    regex.VERBOSE,
)


@dataclass(frozen=True)
class CompareFlags:
    """Train several models with several seeds, and write a report that compares them.

    Each model is called an arm. Finished runs are reused, and stopped ones are continued.
    Any other flag of `captioning train`, such as --data or --epochs, goes to every run.
    """

    seeds: Annotated[
        list[int],
        arg(
            help="How many seeds to train for each arm: 3 means seeds 0, 1 and 2. Several numbers "
            "are taken as the seeds themselves."
        ),
    ] = field(default_factory=lambda: [1])
    sizes: Annotated[
        list[int],
        arg(
            help="Train every arm on each of these numbers of images. A smaller training set is a "
            "subset of the larger ones. By default, all training images are used."
        ),
    ] = field(default_factory=list)
    arms: Annotated[
        list[str],
        arg(
            help="The models to compare. Each is soft, hard, none or random, with any training "
            'flags after it and an optional name before it, as in "dot=hard --score dot".'
        ),
    ] = field(default_factory=lambda: list(KINDS))
    arm: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """Add one arm to those of --arms. This flag may be repeated."""
    baseline: str | None = None
    """Compare every other arm with the arm of this name. By default, all pairs are compared."""
    split: Literal["val", "test"] = "test"
    """The split to report on. Use val while you choose between models, and test at the end."""
    jobs: Annotated[
        int | None,
        arg(
            help="How many runs to train at a time. The default is one on a GPU, and on a CPU one "
            "for each core, up to four."
        ),
    ] = None
    out: Path = Path("runs")
    """The folder for the runs and the report."""
    dry_run: bool = False
    """List the runs and say how many are left, without training any."""


def read_arms(texts: Sequence[str], common: Sequence[str]) -> dict[str, Config]:
    """Returns each arm's config by its name. `common` are the training flags for all arms."""
    from captioning.runs.naming import short_hash
    from captioning.training.planning import label_of, unused_in

    arms: dict[str, Config] = {}
    for text in texts:
        named = re.match(r"((?:(?!^-|\s-)[^=])+)=", text)  # only an = before the flags ends a name
        words = _split_flags(text[named.end() :] if named else text)
        if not words or not (words[0] in KINDS or words[0].startswith("--")):
            raise CaptioningError(
                f"{text!r} is not an arm. Give one of {', '.join(KINDS)}, with any flags and an "
                'optional name, as in "dot=hard --score dot". Close every quotation mark.'
            )
        kind, own = (words[:1], words[1:]) if words[0] in KINDS else ([], words)
        config = config_from([*kind, *common, *own])
        if named:
            name = named[1]
        else:
            alone = config_from([*kind, *own]).replace(
                attention=config.attention, trust=config.trust
            )
            name = label_of(alone.without(*unused_in(config)))
            if arms.get(name, config) != config:  # a label drops paths, and a plug-in's punctuation
                name += f"-{short_hash(own)}"
        if name in arms:
            raise CaptioningError(f'Two arms are called {name}. Name one, as in "mine=soft ...".')
        arms[name] = config
    return arms


def _split_flags(text: str) -> list[str]:
    """Splits `text` into words as a shell does. Returns none if a quotation mark is left open.

    A plug-in's arguments stay whole even without quotes around them: mine:Term(a=1, b="x").
    """

    def protected(match: regex.Match[str]) -> str:
        return shlex.quote(match[0]) if match[0].startswith("(") else match[0]

    try:
        return shlex.split(QUOTED_OR_ARGUMENTS.sub(protected, text))
    except ValueError:
        return []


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
    """Write a report that compares finished runs on one data set.

    Runs that differ only in their seed are pooled as one model, which is called an arm.
    """

    runs: Annotated[
        Positional[list[str]],
        arg(
            help="Run folders, or the folder that `captioning compare` wrote. Write NAME=RUN to "
            "name a run's arm. Runs with the same name are pooled."
        ),
    ]
    out: str = "report.html"
    """The HTML page to write. Its tables and plots are also saved in a folder beside it."""
    baseline: Annotated[
        str | None,
        arg(
            help="Compare every other arm with this one, given by its name or by a run's folder. "
            "By default, all pairs are compared."
        ),
    ] = None
    readouts: Annotated[
        list[str],
        arg(
            help="Also decode each model with these read-outs, and show the results as further "
            "arms. Choose from expected, argmax, sample and marginal."
        ),
    ] = field(default_factory=list)
    split: Literal["val", "test"] = "test"
    """The split to report on. Use val while you choose between models, and test at the end."""
    trust: Annotated[
        bool,
        arg(
            help="Import the plug-ins that the runs name, which runs their code. --split val and "
            "--readouts need this, as they load the models."
        ),
    ] = False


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

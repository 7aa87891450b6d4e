import os
from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.console import say


@dataclass(frozen=True)
class Flags:
    """Compare finished runs on one data set. Runs that differ in the seed alone are pooled."""

    runs: Positional[list[str]]
    """Run folders. NAME=RUN names its arm, and runs with one name are pooled."""
    out: str = "report.html"
    """The page. Its tables and plots also go into a folder beside it, for papers."""
    baseline: str | None = None
    """Compare every other arm with this one: its name, or a run's folder."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "report", arguments)
    from captioning.comparison.report import report

    runs, names = [], {}
    for given in flags.runs:
        name, named, run = given.partition("=")
        if named and not os.path.exists(given):
            names[given := os.path.expanduser(run)] = name
        runs.append(given)
    say(report(runs, flags.out, names=names, baseline=flags.baseline)["text"])
    say(f"\nReport: {flags.out}")
    say(f"Tables and plots for a paper: {os.path.splitext(flags.out)[0]}-files")

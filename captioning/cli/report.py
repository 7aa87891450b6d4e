from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.console import say


@dataclass(frozen=True)
class Flags:
    """Compare finished runs on one data set. Runs that differ in the seed alone are pooled."""

    runs: Positional[list[str]]
    """Run folders."""
    out: str = "report.html"
    """The page. Its tables and plots also go into a folder beside it, for papers."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "report", arguments)
    from captioning.comparison.report import report

    say(report(flags.runs, flags.out)["text"])
    say(f"\nReport: {flags.out}")

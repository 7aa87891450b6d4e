"""`captioning export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.system.console import quoted, say


@dataclass(frozen=True)
class ExportFlags:
    """Write a model and its card into a folder, ready for the Hugging Face Hub."""

    run: Positional[str]
    """A run folder, or its model file."""
    folder: Positional[Path]
    """The folder to write. It will hold no path of this machine."""


def run_export(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)
    from captioning.runs.export import export

    export(flags.run, flags.folder)
    say(f"Model and card: {flags.folder}")
    say(f"Next: add the data's credit and terms to {flags.folder / 'README.md'}, and then")
    say(f"      hf upload OWNER/NAME {quoted(flags.folder)}")

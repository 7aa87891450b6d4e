"""The `captioning` command. Each subcommand imports torch only when it runs."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

from captioning import __version__
from captioning.system.console import reporting, say
from captioning.system.errors import CaptioningError, needing_memory
from captioning.system.process import Terminated, terminate, tune

COMMANDS = {
    "train": "train a captioner, score it on the test split, and draw its attention",
    "resume": "continue a run that was stopped, or train a run for more epochs",
    "evaluate": "score a trained model on a split, or on other data",
    "faithfulness": "test whether a model's words really depend on where it looks",
    "caption": "caption photographs, and optionally draw the attention over them",
    "explain": "give a model your own caption, and see its attention and its probability",
    "explore": "caption photographs and steer the attention, on a local web page",
    "figure": "draw several models' attention as PDF, SVG or PNG",
    "export": "write a model and its model card, ready for the Hugging Face Hub",
    "score": "score a file of captions from any model, in COCO's results format",
    "data": "show what is read from a data set, and what is skipped",
    "compare": "train several variants with several seeds each, and compare them",
    "report": "compare finished runs on one HTML page",
}
# A command is the function `run_<name>` in captioning/cli/<name>.py, or in the module named here.
MODULES = {
    "resume": "train",
    "explain": "caption",
    "score": "evaluate",
    "faithfulness": "evaluate",
    "report": "compare",
}
MEMORY_REMEDY = "Close other programs, or use a smaller --beam or --top, or fewer models."
USAGE = "\n".join(
    [
        "usage: captioning COMMAND [--help] ...",
        "",
        "Show, Attend and Tell: train, compare and see attention in image captioning.",
        "",
        *(f"  {name:<14}{summary}" for name, summary in COMMANDS.items()),
        "",
        "Start with: captioning explore, or captioning train soft",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else USAGE)
        return 0
    if command not in COMMANDS:
        print(f"Error: there is no command {command!r}.\n\n{USAGE}", file=sys.stderr)
        return 2
    module = f"captioning.cli.{MODULES.get(command, command)}"
    return guarded(lambda: getattr(importlib.import_module(module), f"run_{command}")(arguments))


def guarded(work: Callable[[], int | None]) -> int:
    """Runs a command and returns its exit code. A user's mistake is printed with no traceback."""
    tune()
    # On Windows, a pipe's encoding lacks most letters. Escape those letters instead of failing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, terminate)
    try:
        with reporting(always=True), needing_memory(MEMORY_REMEDY):
            return work() or 0
    except CaptioningError as error:
        say(f"Error: {error}", aside=True)
    except BrokenPipeError:  # the reader has gone, as after `| head`; discard what is left
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        say(f"Error: {cause}. Check the path, its permissions and the free space.", aside=True)
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 1

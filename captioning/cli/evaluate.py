import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from captioning.cli.flags import ModelFlags, parse
from captioning.config import Source
from captioning.console import say


@dataclass(frozen=True, kw_only=True)
class Flags(Source, ModelFlags):
    """Score a trained model by free-running decoding, and save its predictions."""

    data: str = ""
    """Other data to score the model on; else the data that it was trained on."""
    split: Literal["val", "test", "all"] = "test"
    """all takes every image of the data."""
    out: str | None = None
    """The folder for the predictions; else eval/ beside the model."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "evaluate", arguments)
    from captioning.cli.printing import evaluation
    from captioning.evaluation.assessment import evaluate

    settings = {name: value for name, value in vars(flags).items() if name != "json"}
    scores = evaluate(**settings)
    if os.environ.get("RANK", "0") == "0":
        say(json.dumps(scores) if flags.json else evaluation(scores))

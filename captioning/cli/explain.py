import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from captioning.cli.flags import Opening, parse
from captioning.console import say


@dataclass(frozen=True, kw_only=True)
class Flags(Opening):
    """Lead a model through your caption: where it looks, and how likely it finds each word."""

    model: Positional[str]
    """A run folder, a model file, demo-soft, demo-hard or hf://owner/name."""
    photo: Positional[Path]
    """The photograph."""
    text: Positional[str]
    """The caption, in quotes."""
    readout: str | None = None
    """What is read for each word: expected, argmax, sample or module:Class; else its own."""
    region: str | None = None
    """Let it see only left,top,right,bottom, as shares of the photograph: 0,0.5,0.5,1."""
    json: bool = False
    """Print JSON alone, with the maps."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "explain", arguments)
    from captioning.cli.caption_output import record
    from captioning.viz.tables import Table

    model = flags.open(flags.model)
    result = model.explain(flags.photo, flags.text, readout=flags.readout, region=flags.region)
    if flags.json:
        say(json.dumps(record(flags.photo, result, details=True)))
        return
    rows = []
    for word, log_prob, weights, rivals in zip(
        result.words, result.word_log_probs, result.distribution, result.alternatives, strict=True
    ):
        row, column = divmod(int(weights.argmax()), weights.shape[1])
        rows.append(
            [
                f"{word} (unknown)" if word in result.unknown else word,
                f"{math.exp(log_prob):.1%}",
                f"row {row + 1}, column {column + 1} ({weights.max():.0%})",
                ", ".join(f"{name} {chance:.0%}" for name, chance in rivals[:3]),
            ]
        )
    say(Table(["word", "probability", "looks most at", "likeliest there"], rows).text())
    say(f"\nLog-probability {result.log_prob:.2f}, confidence {result.confidence:.2f}")

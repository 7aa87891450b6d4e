import json
from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.console import say


@dataclass(frozen=True)
class Flags:
    """Score any model's captions."""

    results: Positional[str]
    """A list of {"image_id": ..., "caption": ...}, as COCO's evaluation takes."""
    references: str
    """An annotation file or folder, in any format that training reads."""
    json: bool = False
    """Print JSON alone."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "score", arguments)
    from captioning.cli.printing import score_line
    from captioning.evaluation.results import score

    scores = score(flags.results, flags.references)
    say(
        json.dumps(scores) if flags.json else f"{scores['images']:,} images\n  {score_line(scores)}"
    )

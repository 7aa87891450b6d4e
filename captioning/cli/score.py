import json
from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional, Suppress

from captioning.cli.flags import parse
from captioning.config import Source, Tokenizer
from captioning.console import say


@dataclass(frozen=True, kw_only=True)
class Flags(Source):
    """Score any model's captions. The flags on tables are for the references."""

    results: Positional[str]
    """A list of {"image_id": ..., "caption": ...} as COCO's evaluation takes, or the like."""
    references: str
    """An annotation file or folder, in any format that training reads."""
    data: Suppress[str] = ""
    images: Suppress[str | None] = None
    tokenizer: Tokenizer | None = None
    """For Chinese and the like: a word is each character, or what lies between spaces."""
    json: bool = False
    """Print JSON alone."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "score", arguments)
    from captioning.cli.printing import score_line
    from captioning.evaluation.results import score

    scores = score(**{k: v for k, v in vars(flags).items() if k not in ("data", "json")})
    say(
        json.dumps(scores) if flags.json else f"{scores['images']:,} images\n  {score_line(scores)}"
    )

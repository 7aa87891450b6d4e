"""What every layout is reduced to, and how those records become a data set."""

import ast
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from captioning.config.options import Split
from captioning.data.dataset import Dataset, Example, Skip
from captioning.system.errors import CaptioningError

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.S)
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)+\]", re.S)
# VizWiz flags its stock answer for a useless photograph, and spam.
DISOWNED = ("is_precanned", "is_rejected")


class Record(NamedTuple):
    place: str  # in the file, for messages
    name: str  # of the photograph
    captions: list[Any]
    split: Split | None = None
    alias: str | None = None  # another id, which results may use
    path: Path | None = None  # where the photograph is, if the reader knows
    fault: str | None = None  # why its captions are not to be used


def collect(dataset: Dataset, records: Iterable[Record]) -> Dataset:
    """One example for each photograph."""
    examples: dict[object, Example] = {}
    names = set()
    for record in records:
        if not (name := record.name.strip()):
            dataset.skipped.append(Skip(record.place, record.fault or "it names no image"))
            continue
        name = posixpath.normpath(name.replace("\\", "/"))
        if (key := (record.path, record.split) if record.path else name) not in examples:
            if name in names:  # packed photographs may share one
                name = f"{record.place}/{name}"
            names.add(name)
            examples[key] = Example(name, name, path=record.path, alias=record.alias)
        example = examples[key]
        if record.split and example.split and record.split != example.split:
            raise CaptioningError(
                f"{dataset.origin}, {record.place}: {name} is in both {example.split} and "
                f"{record.split}. Put all its rows in one split."
            )
        example.split = record.split or example.split
        if record.fault:
            dataset.skipped.append(Skip(f"{name} ({record.place})", record.fault))
            continue
        for caption in record.captions:
            dataset.add_caption(example, caption, record.place)
    dataset.examples = list(examples.values())
    return dataset


def disowned(entry: dict[str, Any]) -> str | None:
    """Why a caption's own authors would leave it out, if they would."""
    flags = (flag for flag in DISOWNED if str(entry.get(flag)).lower() in ("true", "1"))
    return next((f"its caption is flagged {flag}" for flag in flags), None)


def captions_in(field: Any) -> list[Any]:
    """One caption, or a list of them: a real one, or one that Python or NumPy has printed."""
    if isinstance(field, list):
        return [caption for item in field for caption in captions_in(item)]
    if isinstance(field, dict):
        texts = (field[key] for key in ("raw", "caption", "text", "sentence") if key in field)
        return [] if disowned(field) else captions_in(next(texts, None))
    if isinstance(field, str) and _PRINTED_LIST.fullmatch(field.strip()):
        try:
            return [ast.literal_eval(text.replace("\n", " ")) for text in _QUOTED.findall(field)]
        except (ValueError, SyntaxError):
            return [field]
    return [field] if field else []

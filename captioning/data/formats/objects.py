"""JSON in its many shapes, reduced to a list of flat objects, and those to records."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from captioning.config.options import Source
from captioning.data.dataset import SPLIT_NAMES, Dataset
from captioning.data.formats import columns
from captioning.data.formats.records import collect
from captioning.system import files
from captioning.system.errors import CaptioningError

Entry = tuple[str, Any]  # its place in the file, and an object

_START = re.compile(r"\s*+(\{|\[\s*+[\[{\]\"\d])")
_SPACE = re.compile(r"\s*")
_BULK = {"tokens", "sentids", "segmentation", "coco_url", "flickr_url", "date_captured"}
_ANSWERERS = ("assistant", "gpt", "model")


def is_json(text: str) -> bool:
    return _START.match(text) is not None


def parse(path: Path, text: str) -> Any:
    """One JSON value; or, of several in a row as in JSON Lines, their tuple."""
    decoder = json.JSONDecoder(strict=False, object_hook=_without_bulk)
    values, position = [], 0
    with files.parsing_json(path):
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            value, position = decoder.raw_decode(text, space.end())
            values.append(value)
    one_line = path.suffix == ".jsonl" and isinstance(values[0], dict)
    return tuple(values) if len(values) > 1 or one_line else values[0]


def _without_bulk(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop what is never used while parsing goes on: it would be most of the memory."""
    if "raw" in entry or "tokens" not in entry:
        for key in _BULK.intersection(entry):
            del entry[key]
    return entry


def entries(content: Any) -> Iterator[Entry]:
    if not isinstance(content, dict):
        listed = content if isinstance(content, list | tuple) else [content]
        yield from ((f"entry {number}", entry) for number, entry in enumerate(listed, 1))
    elif splits := [key for key in content if key.lower() in SPLIT_NAMES]:
        for split in splits:
            for place, entry in entries(content[split]):
                own = {"split": split} | entry if isinstance(entry, dict) else entry
                yield f"{split}, {place}", own
    elif columns.named(columns.IMAGE, keys := list(content)) and has_captions(keys):
        yield from entries(_transposed(content))
    elif wrapped := _wrapped(content):
        yield from entries(wrapped)
    else:  # each key names a photograph
        for name, value in content.items():
            fields = value if isinstance(value, dict) else {"caption": value}
            yield (
                name,
                fields if columns.named(columns.IMAGE, [*fields]) else {"image": name} | fields,
            )


def has_captions(keys: Sequence[str]) -> bool:
    return bool(columns.named(columns.CAPTION, keys) or columns.named(columns.TEXT, keys))


def _transposed(content: dict[str, Any]) -> list[dict[str, Any]]:
    """A table by columns, as pandas and Hugging Face write one; or else a single object."""
    if not all(isinstance(column, list | dict) for column in content.values()):
        return [content]
    table = {k: x if isinstance(x, dict) else dict(enumerate(x)) for k, x in content.items()}
    rows = dict.fromkeys(row for column in table.values() for row in column)
    return [{name: column.get(row) for name, column in table.items()} for row in rows]


def _wrapped(content: dict[str, Any]) -> Any:
    """The list under a key such as "annotations" or "data", beside notes on the file."""
    for key, value in content.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            keys = list(_flat(value[0]))
            if has_captions(keys) and columns.named(columns.IMAGE, keys) and key.isidentifier():
                return value if len(content) < 10 else None
    return None


def _flat(entry: dict[str, Any]) -> dict[str, Any]:
    """A chat's caption is the first answer, and its photograph may be a part of a question."""
    turns = entry.get("messages") or entry.get("conversations")
    if not isinstance(turns, list):
        return entry
    found: dict[str, Any] = {}
    for turn in (turn for turn in turns if isinstance(turn, dict)):
        said = turn.get("content", turn.get("value"))
        for part in said if isinstance(said, list) else [said]:
            part = part if isinstance(part, dict) else {"text": part}
            if image := part.get("image") or part.get("image_url"):
                found.setdefault("image", image)
            elif turn.get("role", turn.get("from")) in _ANSWERERS:
                found.setdefault("caption", part.get("text"))
    if columns.named(columns.IMAGE, list(entry)):
        found.pop("image", None)
    return {"caption": None} | found | entry


def read(dataset: Dataset, listed: Sequence[Entry], source: Source) -> Dataset:
    strays = [place for place, entry in listed if not isinstance(entry, dict)]
    if strays or not listed:
        fault = f"{strays[0]} is not an object" if strays else "it has no entries"
        raise CaptioningError(
            f'{dataset.origin}: {fault}. Write entries like {{"image": "a.jpg", "caption": "..."}}.'
        )
    listed = [(place, _flat(entry)) for place, entry in listed]
    header = list(dict.fromkeys(key for _, entry in listed for key in entry))
    head = [[entry.get(key) for key in header] for _, entry in listed[:50]]
    found = columns.find_columns(dataset.origin, header, head, source)
    dataset.uses |= columns.FLAGS
    rows = ((place, [entry.get(key) for key in header]) for place, entry in listed)
    return collect(dataset, (found.record(*row) for row in rows))

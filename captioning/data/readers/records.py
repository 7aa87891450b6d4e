"""Rows that pair an image with captions: BLIP's lists, JSON lines, and the rows of a table."""

import ast
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from captioning import files
from captioning.config import Source
from captioning.data.dataset import Dataset, Example, Skip, split_named
from captioning.data.readers.columns import Columns, find_columns
from captioning.errors import CaptioningError


def read_json_list(path: Path, content: list[Any], source: Source) -> Dataset:
    match content:
        case [{"image_id": int(), "caption": _, **rest}, *_] if set(rest) <= {"id"}:
            raise CaptioningError(
                f"{path} is a results file: it has ids but no image names. Score it with "
                "`captioning score`, or give a file of annotations."
            )
    entries = [(f"entry {number}", entry) for number, entry in enumerate(content, 1)]
    return _read_objects(Dataset("blip", path), entries, source)


def read_json_lines(path: Path, text: str, source: Source) -> Dataset:
    entries = [
        (f"line {number}", files.parse_json(line, f"{path}, line {number},"))
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)
        if line.strip()
    ]
    return _read_objects(Dataset("jsonl", path), entries, source)


def _read_objects(dataset: Dataset, entries: list[tuple[str, Any]], source: Source) -> Dataset:
    strays = [place for place, entry in entries if not isinstance(entry, dict)]
    if strays or not entries:
        fault = f"{strays[0]} is not an object" if strays else "the list is empty"
        raise CaptioningError(
            f'{dataset.origin}: {fault}. Write entries like {{"image": "a.jpg", "caption": "..."}}.'
        )
    header = list(dict.fromkeys(key for _, entry in entries for key in entry))
    rows = [(place, [entry.get(key) for key in header]) for place, entry in entries]
    columns = find_columns(dataset.origin, header, [row for _, row in rows[:50]], source)
    return collect(dataset, rows, columns)


def collect(
    dataset: Dataset, rows: Iterable[tuple[str, Sequence[Any]]], columns: Columns
) -> Dataset:
    """Gather rows, each with its place in the file, into one example per image."""
    dataset.uses |= {"image_column", "caption_column"}
    examples: dict[str, Example] = {}
    for place, row in rows:
        if row[columns.image] is None or not (name := str(row[columns.image]).strip()):
            dataset.skipped.append(Skip(place, "it names no image"))
            continue
        name = posixpath.normpath(name.replace("\\", "/"))
        example = examples.setdefault(name, Example(name, name))
        if columns.split is not None:
            split = split_named(row[columns.split], f"{dataset.origin}, {place}")
            if split and example.split and split != example.split:
                raise CaptioningError(
                    f"{dataset.origin}, {place}: {name} is in both {example.split} and {split}. "
                    "Put all its rows in one split, or remove the split column."
                )
            example.split = split or example.split
        captions = [caption for index in columns.captions for caption in _listed(row[index])]
        for caption in [caption for caption in captions if caption] or [""]:
            dataset.add_caption(example, caption, place)
    dataset.examples = list(examples.values())
    return dataset


def _listed(field: Any) -> list[Any]:
    """A field's captions. pandas writes a list of them as its Python literal."""
    if isinstance(field, str) and re.fullmatch(r"""\[\s*['"].*['"]\s*\]""", field.strip(), re.S):
        try:
            return list(ast.literal_eval(field.strip()))
        except (ValueError, SyntaxError):
            return [field]
    return field if isinstance(field, list) else [field]

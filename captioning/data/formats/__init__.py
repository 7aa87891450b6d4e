"""One reader per family of formats. The format is recognised from the content."""

import itertools
import re
from pathlib import Path
from typing import Any

from captioning.config.options import Source
from captioning.data.dataset import Dataset, Skip
from captioning.data.formats import coco, karpathy, lines, objects, parallel, shards, tables
from captioning.system import files
from captioning.system.errors import CaptioningError

MAX_LINE = 100_000  # characters, outside JSON
_FENCE = re.compile(r"^ *```\w* *\r?\n", re.M)


def read_file(path: Path, source: Source) -> Dataset:
    """What one annotation file holds. Photographs are not looked for yet."""
    if shards.is_shard(path):
        return shards.read(path, [path], source)
    if objects.is_json(text := text_of(path, source.encoding)):
        return _read_json(path, objects.parse(path, text), source)
    return read_lines(path, text, source)


def text_of(path: Path, encoding: str | None) -> str:
    """Without the Markdown fence that a chat assistant's answer comes in."""
    text = files.read_text(path, encoding)
    if not objects.is_json(text) and (fence := _FENCE.search(text[:1000])):
        text = text[fence.end() :].partition("\n```")[0]
    if not text or text.isspace():
        raise CaptioningError(f"{path} is empty. Give a file of image names and captions.")
    if "\0" in text[:4096]:
        raise CaptioningError(
            f"{path} is not a text file. Unpack an archive, save a spreadsheet as CSV, or "
            "give --encoding utf-16-le if it is UTF-16 without a byte order mark."
        )
    return text


def read_lines(path: Path, text: str, source: Source) -> Dataset:
    every = files.split_lines(text)
    fault = f"it is over the limit of {MAX_LINE:,} characters for a line"
    long = [Skip(f"line {n}", fault) for n, line in enumerate(every, 1) if len(line) > MAX_LINE]
    every = ["" if len(line) > MAX_LINE else line for line in every]
    head = [line[:1000] for line in itertools.islice(filter(str.strip, every), 20)]
    if long and len(head) < 2:
        raise CaptioningError(f"{path}, {long[0].item}: {fault}. Put each row on its own line.")
    by_space = source.delimiter in ("space", " ")
    if lines.are_tokens(head):
        dataset = lines.read_tokens(path, every)
    elif parallel.are_names(head) and not source.delimiter:
        dataset = _read_names(path, source)
    elif by_space or (not source.delimiter and lines.are_spaced(head)):
        dataset = lines.read_spaced(path, every, insist=by_space)
    else:
        dataset = tables.read(path, every, source)
    dataset.skipped += long
    return dataset


def _read_names(path: Path, source: Source) -> Dataset:
    for folder in (path.parent, path.parent.parent):
        if captions := parallel.groups(folder).get(path):
            return parallel.read(folder, {path: captions}, source)
    raise CaptioningError(
        f"{path} lists images, but has no captions. Put them in a file beside it, line for "
        f"line, called {path.name.partition('.')[0]}_captions.txt."
    )


def _read_json(path: Path, content: Any, source: Source) -> Dataset:
    match content:
        case {"images": [{"sentences": _}, *_]}:
            reader: Any = karpathy
        case {"images": [dict() as first, *_]} if "annotations" in content or not (
            objects.has_captions(list(first))
        ):
            reader = coco
        case [{"image_id": int(), "caption": _, **rest}, *_] if set(rest) <= {"id"}:
            raise CaptioningError(
                f"{path} is a results file: it has ids but no image names. Score it with "
                "`captioning score`, or give a file of annotations."
            )
        case _:
            kind = {"tuple": "jsonl", "list": "blip"}.get(type(content).__name__, "json")
            return objects.read(Dataset(kind, path), list(objects.entries(content)), source)
    try:
        return reader.read(path, content)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else "is of the wrong type"
        raise CaptioningError(f"{path}: an entry {fault}. {reader.LAYOUT}") from error

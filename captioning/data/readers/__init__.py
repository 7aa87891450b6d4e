"""One reader per family of formats. The format is recognised from the content."""

import re
from pathlib import Path
from typing import Any

from captioning import files
from captioning.config import Source
from captioning.data.dataset import Dataset
from captioning.data.readers import coco, flickr, karpathy, records, tables
from captioning.errors import CaptioningError

_BULK = {"tokens", "sentids", "segmentation", "coco_url", "flickr_url", "date_captured"}


def read_file(path: Path, source: Source) -> Dataset:
    """What one annotation file holds. Photographs are not looked for yet."""
    text = files.read_text(path, source.encoding)
    if not text or text.isspace():
        raise CaptioningError(f"{path} is empty. Give a file of image names and captions.")
    if "\0" in text[:4096]:
        raise CaptioningError(
            f"{path} is not a text file. Unpack an archive, save a spreadsheet as CSV, or "
            "give --encoding utf-16-le if it is UTF-16 without a byte order mark."
        )
    if any(map(flickr.TOKEN_LINE.match, text[:1000].splitlines())):
        return flickr.read(path, text)
    one_line_is_enough = path.suffix == ".jsonl" and text.lstrip().startswith("{")
    if one_line_is_enough or re.match(r"\s*\{.*\}[ \t]*[\r\n]\s*\{", text[:100_000]):
        return records.read_json_lines(path, text, source)
    if not re.match(r"\s*(\{|\[\s*[\[{\]\"\d])", text):
        return tables.read(path, text, source)

    content = files.parse_json(text, path, object_hook=_without_bulk)
    if isinstance(content, list):
        return records.read_json_list(path, content, source)
    if not isinstance(images := content.get("images"), list) or not images:
        raise CaptioningError(
            f"{path} has no list of \"images\". Give COCO's or Karpathy's layout, or a list of "
            '{"image": ..., "caption": ...}.'
        )
    reader = karpathy if isinstance(images[0], dict) and "sentences" in images[0] else coco
    try:
        return reader.read(path, content)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else "is of the wrong type"
        raise CaptioningError(f"{path}: an entry {fault}. {reader.LAYOUT}") from error


def _without_bulk(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop what is never used while parsing goes on: it would be most of the memory."""
    if "raw" in entry or "tokens" not in entry:
        for key in _BULK.intersection(entry):
            del entry[key]
    return entry

"""The one way in for annotations and results.

Each container gives a `RawTable` of rows: objects.py for JSON, tables.py for text, archives.py for
binary files, and folders.py for a folder. fields.py picks the image, the captions and the split
among the rows' fields, and records.py makes a `Dataset` of them.
"""

import re
from pathlib import Path

from captioning.config.settings import Source
from captioning.data.formats import archives, fields, markup, objects, tables, workbooks, yaml_files
from captioning.data.formats.fields import NotAnnotations, RawTable
from captioning.system import files
from captioning.system.errors import CaptioningError

_FENCE = re.compile(r"^ *```\w* *\r?\n", re.M)  # that a chat assistant's answer comes in
_NOT_LINES = (".xlsx", ".xlsm", ".zip", ".json", ".jsonl", *yaml_files.SUFFIXES)
_NAMES = re.compile(rf"\t\S|{tables.SUFFIX}\b|[,;|](image_?)?id\s*$")


def read_text(path: Path, encoding: str | None) -> str:
    """Returns a file's text, without any Markdown code fence around it."""
    return unfenced(files.read_text(path, encoding))


def unfenced(text: str) -> str:
    """Returns what is inside a Markdown code fence near the start of `text`, or else all of it."""
    if not objects.START.match(text) and (fence := _FENCE.search(text[:1000])):
        return text[fence.end() :].partition("\n```")[0]
    return text


def read_table(path: Path, source: Source) -> RawTable:
    """Binary files are known by their suffix, and text by its content."""
    if archives.kind_of(path):
        return archives.read_archives(path, [path], source)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return workbooks.read_workbook(path, source)
    text = read_text(path, source.encoding)
    if not text or text.isspace():
        raise NotAnnotations(f"{path} is empty. Give a file of image names and captions.")
    if (zero := text.find("\0", 0, 4096)) >= 0:
        raise CaptioningError(
            f"{path} is not a text file: line {len(files.split_lines(text[:zero]))} holds a NUL "
            "character. Remove that; or unpack the file, or save it as CSV or JSON."
        )
    if objects.START.match(text) or path.suffix.lower() in yaml_files.SUFFIXES:
        return objects.read_objects(path, text, source)
    return tables.read_lines(path, files.split_lines(text), source)


def bare_captions(path: Path, encoding: str | None) -> list[str]:
    """The lines of a text file that holds captions and no names; of any other file, none."""
    if not path.is_file() or archives.kind_of(path) or path.suffix.lower() in _NOT_LINES:
        return []
    lines = files.split_lines(text := read_text(path, encoding))
    head = [line[:1000] for line in lines[:50] if line.strip()]
    if objects.START.match(text) or any(_NAMES.search(line) for line in head):
        return []
    starts = [re.split("[,;|]", line)[0] for line in head]
    prose = sum(fields.is_prose(start) and not re.match(r"\S*\d", start) for start in starts)
    if 3 * prose <= len(head):
        return []
    return [markup.plain_text(line) for line in (lines if lines[-1] else lines[:-1])]

"""Reads annotation and results files, in every format.

Each kind of file is first read as a `RawTable` of rows: JSON and YAML by objects.py, delimited text
by tables.py, Excel by workbooks.py, and shards by archives.py. Then fields.py decides which fields
hold the image, the captions and the split, and records.py turns the rows into a `Dataset`. For a
folder, folders.py chooses the files to read.
"""

import re
from pathlib import Path

from captioning.config.settings import Source
from captioning.data.formats import archives, fields, markup, objects, tables, workbooks, yaml_files
from captioning.data.formats.fields import NotAnnotations, RawTable
from captioning.system import files
from captioning.system.errors import CaptioningError

_FENCE = re.compile(r"^ *```\w* *\r?\n", re.M)  # as around code copied from a chat
_NOT_LINES = (".xlsx", ".xlsm", ".zip", ".json", ".jsonl", *yaml_files.SUFFIXES)
# Signs that a line names an image: a second column, a file suffix, or a header ending in id.
_NAMES = re.compile(rf"\t\S|{tables.SUFFIX}\b|[,;|](image_?)?id\s*$")


def read_text(path: Path, encoding: str | None) -> str:
    """Returns a file's text, without any Markdown code fence around it."""
    return unfenced(files.read_text(path, encoding))


def unfenced(text: str) -> str:
    """Returns what is inside a Markdown code fence near the start of `text`, or else all of it."""
    fence = _FENCE.search(text[:1000])
    if fence and not objects.START.match(text):
        return text[fence.end() :].partition("\n```")[0]
    return text


def read_table(path: Path, source: Source) -> RawTable:
    """Reads a file as rows. Binary files and YAML are known by suffix, and the rest by content."""
    if archives.kind_of(path):
        return archives.read_archives(path, [path], source)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return workbooks.read_workbook(path, source)
    text = read_text(path, source.encoding)
    if not text or text.isspace():
        raise NotAnnotations(f"{path} is empty. Give a file of image names and captions.")
    zero = text.find("\0", 0, 4096)
    if zero >= 0:
        raise CaptioningError(
            f"{path} is not a text file: line {len(files.split_lines(text[:zero]))} holds a NUL "
            "character. Remove it. If the file is binary, unpack it or save it as CSV or JSON."
        )
    if objects.START.match(text) or path.suffix.lower() in yaml_files.SUFFIXES:
        return objects.read_objects(path, text, source)
    return tables.read_lines(path, files.split_lines(text), source)


def bare_captions(path: Path, encoding: str | None) -> list[str]:
    """Returns the lines of a text file that holds captions without image names.

    For any other file, it returns an empty list.
    """
    if not path.is_file() or archives.kind_of(path) or path.suffix.lower() in _NOT_LINES:
        return []
    text = read_text(path, encoding)
    lines = files.split_lines(text)
    head = [line[:1000] for line in lines[:50] if line.strip()]
    if objects.START.match(text) or any(_NAMES.search(line) for line in head):
        return []
    starts = [re.split("[,;|]", line)[0] for line in head]
    prose = sum(fields.is_prose(start) and not re.match(r"\S*\d", start) for start in starts)
    if 3 * prose <= len(head):
        return []
    return [markup.plain_text(line) for line in (lines if lines[-1] else lines[:-1])]

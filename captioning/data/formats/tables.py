"""CSV and its relatives, as spreadsheets, pandas, Kaggle and people write them."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import clevercsv

from captioning.config.options import Source
from captioning.data.dataset import SPLIT_NAMES, Dataset
from captioning.data.formats import columns
from captioning.data.formats.records import Record, collect
from captioning.data.formats.rows import Row, rows
from captioning.data.images import is_image_name
from captioning.system.console import log
from captioning.system.errors import CaptioningError

HEAD_ROWS = 50


def read(path: Path, lines: list[str], source: Source) -> Dataset:
    sample = [line[:1000] for line in lines[:200]]
    delimiter = _delimiter(path, sample, source.delimiter)
    seconds = [line.partition(delimiter)[2] for line in sample if line.strip(f"{delimiter} ")]
    spaced = delimiter in ",;" and 2 * sum(x.startswith(" ") for x in seconds) > len(seconds)
    body = rows(path, lines, delimiter, spaced)
    header, head = _split_header(path, list(itertools.islice(body, HEAD_ROWS)), source)
    found = columns.find_columns(path, header, [fields for _, fields in head], source)
    typed = any(len(fields) < len(header) for _, fields in head)  # a program writes every field
    rejoined = []

    def records() -> Iterator[Record]:
        for line, fields in itertools.chain(head, body):
            if _trimmed(fields) == _trimmed(header):  # files joined end to end repeat it
                continue
            if spill := _spill(fields, header, found.captions[0], typed):
                if len(found.captions) > 1:
                    fault = "it has more fields than the header; put its captions in quotes"
                    yield Record(f"line {line}", "", [], fault=fault)
                    continue
                caption = slice(found.captions[0], found.captions[0] + spill + 1)
                fields[caption] = [(delimiter + " " * spaced).join(fields[caption])]
                rejoined.append(line)
            yield found.record(f"line {line}", fields + [""] * (len(header) - len(fields)))

    dataset = collect(Dataset("table", path, uses={"delimiter", *columns.FLAGS}), records())
    if rejoined:
        log.warning(
            "%s: on %d of its lines, from line %d, a %r outside quotes was read as a part "
            "of the caption.",
            *(path, len(rejoined), rejoined[0], delimiter),
        )
    return dataset


def _delimiter(path: Path, sample: list[str], given: str | None) -> str:
    delimiter = "\t" if given in ("tab", r"\t") else given
    if delimiter is None:  # the mark beside the images' names, if they all have the same one
        text = "\n".join(sample)[:50_000]
        marks = {
            mark
            for name, mark in re.findall(r'(\.\w+)"? ?([,;\t|])', text)
            if is_image_name(f"x{name}")
        }
        dialect = None if len(marks) == 1 else clevercsv.Sniffer().sniff(text, list(",;\t|"))
        delimiter = marks.pop() if len(marks) == 1 else dialect.delimiter if dialect else ""
    if not delimiter or len(delimiter) != 1 or delimiter in '"\r\n':
        raise CaptioningError(
            f"{path}: cannot tell what separates image names from captions. Give --delimiter "
            "one character, or the word tab or space. If the names are in another file, give "
            "the folder."
        )
    return delimiter


def _trimmed(fields: list[str]) -> list[str]:
    return fields[: max((n + 1 for n, field in enumerate(fields) if field.strip()), default=0)]


def _spill(fields: list[str], header: list[str], caption: int, typed: bool) -> int:
    """How many fields after the caption's are the rest of it, as its commas were not quoted."""

    def goes_on(field: str) -> bool:
        word = field.strip().lower()
        is_prose = field.startswith(" ") and any(map(str.isalpha, word))
        return is_prose and word not in SPLIT_NAMES and not is_image_name(word)

    spill = max(len(_trimmed(fields)) - len(_trimmed(header) or header), 0)
    if len(header) > len(_trimmed(header)) > 0 and len(fields) == len(header) and not typed:
        spill = 0  # a last column without a name
    if typed or len(fields) > len(header):
        return max(spill, len(list(itertools.takewhile(goes_on, fields[caption + 1 :]))))
    return spill


def _split_header(path: Path, head: list[Row], source: Source) -> tuple[list[str], list[Row]]:
    """The column names, blank if the table has none, and the rows below them. Titles go."""
    wanted = re.compile(re.escape(columns.plain(source.image_column or "")) or columns.IMAGE)
    wide = [(index, fields) for index, (_, fields) in enumerate(head) if len(_trimmed(fields)) > 1]

    def from_data(index: int) -> tuple[list[str], list[Row]]:
        width = min(len(_trimmed(fields)) for n, fields in wide if n >= index)
        above = head[index - 1][1] if index else []
        named = len(_trimmed(above)) >= width and not any(map(is_image_name, above))
        return above if named else [""] * width, head[index:]

    for index, fields in wide:
        if any(map(is_image_name, fields)):
            return from_data(index)
        if columns.named(wanted, fields) and columns.named(columns.CAPTION, fields):
            return fields, head[index + 1 :]
    for index, fields in wide:  # the image names have no suffix
        if columns.named(wanted, fields) and not (source.image_column or "").isdecimal():
            return fields, head[index + 1 :]
    for index, fields in wide:  # nor has the header a known name, if there is one
        if any(
            field.strip()[:1].isdecimal() or re.fullmatch(r"\S*\d\S*", field) for field in fields
        ) or any(len(field.split()) > 2 for field in fields):
            return from_data(index)
    raise CaptioningError(
        f"{path} has no row with an image's name and a caption. Write rows like a.jpg,a dog; "
        "if another character separates them, give it as --delimiter."
    )

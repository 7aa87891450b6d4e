"""CSV and its relatives, as spreadsheets, pandas and Kaggle write them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import clevercsv

from captioning.config import Source
from captioning.data.dataset import Dataset, Skip
from captioning.data.images import is_image_name
from captioning.data.readers import columns, records
from captioning.errors import CaptioningError

Row = tuple[int, list[str]]  # its first line's number, and its fields
HEAD_ROWS = 50


def read(path: Path, text: str, source: Source) -> Dataset:
    delimiter = "\t" if source.delimiter in ("tab", r"\t") else source.delimiter
    if delimiter is None:
        sample = "".join(itertools.islice(io.StringIO(text, newline=None), 200))[:50_000]
        dialect = clevercsv.Sniffer().sniff(sample, delimiters=list(",;\t|"))
        delimiter = dialect.delimiter if dialect else ""
    if not delimiter or len(delimiter) != 1:
        raise CaptioningError(
            f"{path}: cannot tell what separates image names from captions. Give --delimiter "
            "one character, or the word tab."
        )
    rows = _rows(path, text, delimiter)
    header, head = _split_header(path, list(itertools.islice(rows, HEAD_ROWS)), source)
    found = columns.find_columns(path, header, [fields for _, fields in head], source)
    dataset = Dataset("table", path, uses={"delimiter"})

    def fitted() -> Iterator[tuple[str, list[str]]]:
        last = len(header) - 1
        for line, fields in itertools.chain(head, rows):
            if fields == header:  # files joined end to end repeat it
                continue
            if len(fields) > len(header) and last not in found.captions:
                dataset.skipped.append(Skip(f"line {line}", "it has more fields than the header"))
                continue
            fields = [
                *fields[:last],
                f"{delimiter} ".join(fields[last:]),
            ]  # a caption's unquoted commas
            yield f"line {line}", fields + [""] * (len(header) - len(fields))

    return records.collect(dataset, fitted(), found)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without their empty last fields."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter in ",;")
    line = 1
    remedy = "Close the quotation mark there, or double it."
    try:
        for fields in reader:
            for field in fields if reader.line_num > line else []:
                if any(is_image_name(part.split(delimiter)[0]) for part in field.split("\n")[1:]):
                    raise CaptioningError(f"{path}, line {line}: a field swallows rows. {remedy}")
            while fields and not fields[-1].strip():
                fields.pop()
            if fields:
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise CaptioningError(f"{path}, line {line}: {error}. {remedy}") from error


def _split_header(path: Path, head: list[Row], source: Source) -> tuple[list[str], list[Row]]:
    """The column names, blank if the table has none, and the rows below them. Titles go."""
    wanted = re.compile(re.escape(columns.plain(source.image_column or "")) or columns.IMAGE)
    for index, (_, fields) in enumerate(head):
        if len(fields) > 1 and any(map(is_image_name, fields)):  # the first row of data
            above = head[index - 1][1] if index else []
            return above if len(above) >= len(fields) else [""] * len(fields), head[index:]
        if (
            len(fields) > 1
            and columns.named(wanted, fields)
            and columns.named(columns.CAPTION, fields)
        ):
            return fields, head[index + 1 :]
    for index, (_, fields) in enumerate(head):  # the image names have no suffix
        if len(fields) > 1 and columns.named(wanted, fields):
            return fields, head[index + 1 :]
    raise CaptioningError(
        f"{path} has no row with an image's name and a caption, and no header such as "
        "image,caption. Add that header, or give --delimiter and --image-column."
    )

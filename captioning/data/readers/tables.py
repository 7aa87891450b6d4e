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

Row = tuple[int, list[str]]  # its first line's number, and its cells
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
    found = columns.find_columns(path, header, [cells for _, cells in head], source)
    dataset = Dataset("table", path)

    def fitted() -> Iterator[tuple[str, list[str]]]:
        last = len(header) - 1
        for line, cells in itertools.chain(head, rows):
            if cells == header:  # files joined end to end repeat it
                continue
            if len(cells) > len(header) and last not in found.captions:
                dataset.skipped.append(Skip(f"line {line}", "it has more cells than the header"))
                continue
            cells = [
                *cells[:last],
                f"{delimiter} ".join(cells[last:]),
            ]  # a caption's unquoted commas
            yield f"line {line}", cells + [""] * (len(header) - len(cells))

    return records.collect(dataset, fitted(), found)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without their empty last cells."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter in ",;")
    line = 1
    remedy = "Close the quotation mark there, or double it."
    try:
        for cells in reader:
            for cell in cells if reader.line_num > line else []:
                if any(is_image_name(part.split(delimiter)[0]) for part in cell.split("\n")[1:]):
                    raise CaptioningError(f"{path}, line {line}: a cell swallows rows. {remedy}")
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CaptioningError(f"{path}, line {line}: {error}. {remedy}") from error


def _split_header(path: Path, head: list[Row], source: Source) -> tuple[list[str], list[Row]]:
    """The column names, blank if the table has none, and the rows below them. Titles go."""
    wanted = re.compile(re.escape(columns.plain(source.image_column or "")) or columns.IMAGE)
    for index, (_, cells) in enumerate(head):
        if len(cells) > 1 and any(map(is_image_name, cells)):  # the first row of data
            above = head[index - 1][1] if index else []
            return above if len(above) >= len(cells) else [""] * len(cells), head[index:]
        if (
            len(cells) > 1
            and columns.named(wanted, cells)
            and columns.named(columns.CAPTION, cells)
        ):
            return cells, head[index + 1 :]
    for index, (_, cells) in enumerate(head):  # the image names have no suffix
        if len(cells) > 1 and columns.named(wanted, cells):
            return cells, head[index + 1 :]
    raise CaptioningError(
        f"{path} has no row with an image's name and a caption, and no header such as "
        "image,caption. Add that header, or give --delimiter and --image-column."
    )

"""From a table's lines to rows of fields, past the stray quotation marks of typed files."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from captioning.data.images import is_image_name
from captioning.system.console import log

Row = tuple[int, list[str]]  # its first line's number, and its fields


def rows(path: Path, lines: list[str], delimiter: str, spaced: bool) -> Iterator[Row]:
    """Those that hold anything. In a `spaced` table, a space follows each delimiter."""
    start, unclosed = 0, []

    def parsed(part: Iterable[str], quoting: bool = True, strict: bool = False) -> Any:
        mode: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
        return csv.reader(
            part, delimiter=delimiter, skipinitialspace=spaced, quoting=mode, strict=strict
        )

    while start < len(lines):
        first = start
        reader = parsed((f"{lines[n]}\n" for n in range(first, len(lines))), strict=True)
        try:
            for fields in reader:
                if first + reader.line_num > start + 1 and _swallows_rows(fields, delimiter):
                    break
                if any(map(str.strip, fields)):
                    yield start + 1, fields
                start = first + reader.line_num
        except csv.Error:
            pass
        if start < len(lines):  # this line's quotation marks are not CSV's, so it stands alone
            closed = lines[start].count('"') % 2 == 0
            fields = next(parsed([lines[start]], quoting=closed))
            unclosed += [] if closed else [start + 1]
            yield (start := start + 1), fields if closed else [x.strip('"') for x in fields]
    if unclosed:
        log.warning(
            "%s: on %d of its lines, from line %d, a quotation mark is never closed. Each "
            "was read as a row of its own.",
            *(path, len(unclosed), unclosed[0]),
        )


def _swallows_rows(fields: list[str], delimiter: str) -> bool:
    later_lines = (line for field in fields for line in field.split("\n")[1:])
    return any(
        delimiter in line and any(map(is_image_name, line.split(delimiter))) for line in later_lines
    )

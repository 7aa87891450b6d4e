"""Reads text files as rows: CSV and its relatives, and lines of a name followed by a caption."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import clevercsv

from captioning.config.settings import Source
from captioning.data.dataset import SPLIT_NAMES
from captioning.data.formats import fields
from captioning.data.formats.fields import (
    Fields,
    NotAnnotations,
    RawTable,
    Row,
    is_file_name,
    named,
)
from captioning.data.images import SUFFIXES, is_image_name
from captioning.system.console import log
from captioning.system.errors import CaptioningError

Line = tuple[int, list[str]]  # a line's number and its cells

MAX_LINE = 100_000  # characters
DELIMITERS = "\t|;,"  # those that are rarer in captions come first, and win a tie
SUFFIX = f"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
_TOKEN = re.compile(  # as in 1.jpg#0, or in Flickr8k-CN 1.jpg#zhc#0
    r'([^\t"]{1,255}?\.[\w.]{1,12}|[\w-]{1,255})(?:#[a-z]+)?#\d+(?:\s++(?![,;|])|$)(.*)'
)
_SPACED = re.compile(  # a name with a suffix or a digit, a space, and the caption
    rf"([^\t,;|\"]{{1,255}}?{SUFFIX}|(?=[\w./-]*\d)[\w./-]{{1,255}}+(?![^\t,;|]*{SUFFIX}))"
    r"[ \xa0]+(?![\s,;|])(.*)"
)
_ANY_NAME = re.compile(r"(\S+)\s+(.*)")
# A spreadsheet puts quotes around text that holds quotation marks, tabs or line breaks.
_QUOTED = re.compile(r'"(?:[^"]*+(""[^"]*+)++|[^"\t\n]*+[\t\n][^"]*+)"')
_DATA = re.compile(r"\s*\d|\S*\d\S*$|\s*(\S+\s+){2}\S")  # an id or a sentence
_NO_FORMULA = re.compile(r"^'(?=\s*[-=+@])")  # a leading ' marks a cell as text, not a formula


def read_lines(path: Path, lines: list[str], source: Source) -> RawTable:
    """Reads Flickr's token file, lines of a name and a caption, or a delimited table."""
    fault = f"it is over the limit of {MAX_LINE:,} characters for a line"
    long = [Row(f"line {n}", {}, fault=fault) for n, x in enumerate(lines, 1) if len(x) > MAX_LINE]
    lines = ["" if len(line) > MAX_LINE else line for line in lines]
    head = [line[:1000].strip() for line in itertools.islice(filter(str.strip, lines), 20)]
    if long and len(head) < 2:
        raise CaptioningError(f"{path}, {long[0].place}: {fault}. Put each row on its own line.")
    tokens = [match[1] for match in map(_TOKEN.match, head) if match]
    # One match is enough only if it is a file name, since a name such as scan#1.jpg also matches.
    is_token_file = any(map(is_image_name, tokens)) or 2 * len(tokens) > len(head)
    tab_counts = {line.count("\t") for line in lines[:200] if line.strip()}
    has_more_columns = len(head) > 1 and len(tab_counts) == 1 and min(tab_counts) > 1
    if is_token_file and not has_more_columns:
        table = _read_pairs("flickr", path, lines, [_TOKEN], source)
    elif source.delimiter in ("space", " "):
        table = _read_pairs("lines", path, lines, [_SPACED, _ANY_NAME], source)
    elif not source.delimiter and 2 * sum(bool(_SPACED.match(x)) for x in head) > len(head):
        table = _read_pairs("lines", path, lines, [_SPACED], source)
    else:
        table = _read_delimited(path, lines, source)
    return table._replace(rows=itertools.chain(table.rows, long))


def _read_pairs(
    format: str, path: Path, lines: list[str], patterns: list[re.Pattern[str]], source: Source
) -> RawTable:
    """Reads a name and a caption from each line, with the first of the `patterns` that matches."""
    rows: list[Row] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        match = next(filter(None, (pattern.match(line) for pattern in patterns)), None)
        previous = rows[-1].values.get("caption", "") if rows else ""
        is_inside_quotes = previous.startswith('"') and previous.count('"') % 2 == 1
        if match:
            rows.append(Row(f"line {number}", {"image": match[1], "caption": _unquoted(match[2])}))
        elif is_inside_quotes and len(previous) < MAX_LINE:
            rows[-1].values["caption"] = _unquoted(f"{previous}\n{line}")
        elif line:
            rows.append(Row(f"line {number}", {}, fault="it is not a name and then a caption"))
    tabbed = [row.place for row in rows if "\t" in row.values.get("caption", "")]
    _warn(path, tabbed, "a second tab was read as a part of the caption")
    return fields.table_of(format, path, rows, source, Fields())


def _unquoted(caption: str) -> str:
    return caption[1:-1].replace('""', '"') if _QUOTED.fullmatch(caption) else caption


def _warn(path: Path, places: list[str], text: str) -> None:
    """Gives one warning for all the lines at `places`, if there are any."""
    if places:
        log.warning("%s: on %d of its lines, from %s, %s.", path, len(places), places[0], text)


def _read_delimited(path: Path, lines: list[str], source: Source) -> RawTable:
    """Reads CSV or the like. A caption whose commas were not quoted is put together again."""
    sample = [line[:1000] for line in lines[:200]]
    delimiter = _delimiter(path, sample, source)
    rests = [line.partition(delimiter)[2] for line in sample if line.strip(f"{delimiter} ")]
    spaced = delimiter in ",;" and 2 * sum(rest.startswith(" ") for rest in rests) > len(rests)
    header, body = split_header(path, list(_cells(path, lines, delimiter, spaced)), source)
    keys = column_names(header)
    some_rows = [as_row(keys, *line) for line in fields.sample_of(body)]
    table = fields.table_of("table", path, some_rows, source)
    caption = keys.index(table.fields.captions[0][0])
    ragged = any(len(cells) < len(header) for _, cells in body[:50])  # so it was typed by hand

    def rows() -> Iterator[Row]:
        rejoined = []
        for number, cells in body:
            extra = _overflow(cells, header, caption, ragged)
            if extra and len(table.fields.captions) > 1:
                fault = "it has more fields than the header; put its captions in quotes"
                yield Row(f"line {number}", {}, fault=fault)
                continue
            for _ in range(extra):
                first, rest = cells[caption], cells.pop(caption + 1)
                tight = f"{first[-9:]}{delimiter}{rest[:9]}" in lines[number - 1]  # as in 1,5
                cells[caption] = first + delimiter + " " * (spaced and not tight) + rest
            rejoined += [f"line {number}"] if extra else []
            yield as_row(keys, number, cells)
        _warn(path, rejoined, f"a {delimiter!r} outside quotes was read as a part of the caption")

    return table._replace(rows=rows())


def column_names(header: list[str]) -> list[str]:
    """Returns a unique name for each column. A blank or repeated one gets its number: text#3."""
    names = [name.strip() for name in header]
    uses = Counter(names)
    return [x if x and uses[x] == 1 else f"{x}#{n}" for n, x in enumerate(names, 1)]


def as_row(keys: list[str], number: int, cells: list[str]) -> Row:
    """Returns the row for line `number`. Cells that are missing at its end are blank."""
    texts = itertools.chain((_NO_FORMULA.sub("", cell) for cell in cells), itertools.repeat(""))
    return Row(f"line {number}", dict(zip(keys, texts, strict=False)))


def _delimiter(path: Path, sample: list[str], source: Source) -> str:
    """Returns the character between fields: the user's choice, or else clevercsv's.

    clevercsv chooses among the characters that set the most file names or ids apart. Left to
    itself, it may take the commas or bars inside the captions for the delimiter.
    """

    def names_set_apart(delimiter: str) -> tuple[int, int]:
        cells = (cell.strip('" ') for line in sample for cell in line.split(delimiter))
        names = sum(is_file_name(cell) and set(cell).isdisjoint(DELIMITERS) for cell in cells)
        ids = sum(line.partition(delimiter)[0].strip('" ').isdecimal() for line in sample)
        return names, ids

    if source.delimiter:
        delimiter = "\t" if source.delimiter in ("tab", r"\t") else source.delimiter
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise CaptioningError(
                f"{path}: {delimiter!r} cannot separate its fields. Give --delimiter one "
                "character, or the word tab or space."
            )
        return delimiter
    text = "\n".join(sample)
    counts = {mark: names_set_apart(mark) for mark in DELIMITERS if mark in text}
    candidates = [mark for mark in counts if counts[mark] == max(counts.values())]
    if not candidates:
        raise _not_a_table(path, source)
    dialect = clevercsv.Detector().detect(text, delimiters=candidates)
    return dialect.delimiter if dialect and dialect.delimiter else candidates[0]


def _not_a_table(path: Path, source: Source) -> NotAnnotations:
    if isinstance(source, fields.Results):
        return NotAnnotations(
            f"{path} does not say which image each caption is for. Write rows like a.jpg,a dog "
            "or save it as JSON. Captions alone are scored only against references that are line "
            "for line too."
        )
    return NotAnnotations(
        f"{path} has no row with an image's name and a caption. Write rows like a.jpg,a dog. If "
        "something else separates them, give --delimiter that character, or the word tab or "
        "space. If the names are in another file, give the folder."
    )


def _cells(path: Path, lines: list[str], delimiter: str, spaced: bool) -> Iterator[Line]:
    """Yields the cells of each row. A line with a stray quotation mark is a row by itself.

    `spaced` says that a space follows each delimiter. This uses the csv module, because clevercsv's
    reader takes an inch mark, as in 5" nail, for the start of a quotation that swallows later rows.
    """
    start, unclosed = 0, []
    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced)
    while start < len(lines):
        first = start
        reader = parse((f"{lines[n]}\n" for n in range(first, len(lines))), strict=True)
        with contextlib.suppress(csv.Error):
            for cells in reader:
                inner = (x for cell in cells for x in cell.split("\n")[1:] if delimiter in x)
                if any(is_file_name(cell) for line in inner for cell in line.split(delimiter)):
                    break  # a quotation mark has swallowed the next rows
                yield start + 1, cells
                start = first + reader.line_num
        if start < len(lines):
            line, start = lines[start], start + 1
            if line.count('"') % 2 == 0:
                yield start, next(parse([line]))
            else:
                unclosed.append(f"line {start}")
                yield start, [x.strip('"') for x in next(parse([line], quoting=csv.QUOTE_NONE))]
    _warn(path, unclosed, "a quotation mark is never closed. Each was read as a row of its own")


def _width(cells: list[str]) -> int:
    """Returns the number of cells, not counting blank ones at the end."""
    return max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _overflow(cells: list[str], header: list[str], caption: int, ragged: bool) -> int:
    """Returns how many cells after column `caption` are really the rest of an unquoted caption.

    `ragged` says that the rows of this table leave out their last cells when those are blank.
    """

    def continues(pair: tuple[str, str]) -> bool:
        before, cell = pair
        if before[-1:].isdecimal() and re.match(r"\d+( +\w|\W*$)", cell):  # as in 1,5
            return True
        word = cell.strip().lower()
        return cell[:1] == " " and word not in ("", *SPLIT_NAMES) and not is_file_name(word)

    width, uneven = _width(header) or len(header), ragged or len(cells) != len(header)
    if not uneven and width == len(header):
        return 0
    sure = max(_width(cells) - width, 0) if uneven else 0  # otherwise it is an unnamed column
    likely = len(list(itertools.takewhile(continues, itertools.pairwise(cells[caption:]))))
    return max(sure, likely if ragged else min(likely, len(cells) - width))


def split_header(path: Path, lines: list[Line], source: Source) -> tuple[list[str], list[Line]]:
    """Returns the column names and the rows of data, leaving out any title above them.

    The names are blank if the table has no header.
    """
    lines = [line for line in lines if _width(line[1])]
    wanted = re.compile(re.escape(fields.plain(source.image_column or "")) or fields.IMAGE)
    wide = [(n, cells) for n, (_, cells) in enumerate(lines[:50]) if _width(cells) > 1]
    # The data starts at the first file name, or below a header that names images and captions.
    starts = [n for n, cells in wide if any(map(is_file_name, cells))]
    headers = [(n + 1, cells) for n, cells in wide if named(wanted, cells)]
    starts += [n for n, cells in headers if named(fields.CAPTION, cells)]
    starts.sort()
    # Failing those, it starts below a header that names images, or at a row that looks like data.
    starts += [n for n, _ in headers if not (source.image_column or "").isdecimal()]
    starts += [n for n, cells in wide if any(map(_DATA.match, cells))]
    if not starts:
        raise _not_a_table(path, source)
    start = starts[0]
    width = min((_width(cells) for n, cells in wide if n >= start), default=0)
    above = lines[start - 1][1] if start else []
    is_header = _width(above) >= width or (named(wanted, above) and _width(above) > 1)
    if not is_header or any(map(is_file_name, above)):
        return [""] * width, lines[start:]
    names = above[: _width(above)]  # files that were joined end to end repeat the header
    return above, [line for line in lines[start:] if line[1][: len(names)] != names]

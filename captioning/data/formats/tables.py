"""CSV and its relatives, and lines of names and captions, as rows."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from captioning.config.settings import Source
from captioning.data.dataset import SPLIT_NAMES
from captioning.data.formats import fields
from captioning.data.formats.fields import CAPTION, IMAGE, Fields, RawTable, Row, named
from captioning.data.images import SUFFIXES, is_image_name
from captioning.system.console import log
from captioning.system.errors import CaptioningError

Line = tuple[int, list[str]]  # its number, and its cells

MAX_LINE = 100_000  # characters
DELIMITERS = "\t|;,"  # of two that fit equally, the first is taken: it is rarer in a caption
SUFFIX = f"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
# Flickr8k-CN has #zhc#0. A spreadsheet may have changed the tab, and added quotation marks.
_TOKEN = re.compile(
    r'(?P<quote>"?)(?P<name>[^\t"]{1,255}?\.[\w.]{1,12}|[\w-]{1,255})(?:#[a-z]+)?#\d+(?P<closed>"?)'
    r"(?: *(?P<gap>[\t,;|])|[ \xa0]+|$)(?P<caption>.*)"
)
_SPACED = re.compile(  # a name with a suffix or a digit, a space, and the caption
    rf"([^\t,;|\"]{{1,255}}?{SUFFIX}|(?=[\w./-]*\d)[\w./-]{{1,255}}+(?![^\t,;|]*{SUFFIX}))"
    r"[ \xa0]+(?![\s,;|])(.*)"
)
_DATA = re.compile(r"\s*\d|\S*\d\S*$|\s*(\S+\s+){2}\S")  # an id or a sentence, so no header
_NO_FORMULA = re.compile(r"^'(?=\s*[-=+@])")  # as a spreadsheet, and we, keep a cell as text


def read_lines(path: Path, lines: list[str], source: Source) -> RawTable:
    """Flickr's token file, names and captions with a space between, or a delimited table."""
    fault = f"it is over the limit of {MAX_LINE:,} characters for a line"
    long = [Row(f"line {n}", {}, fault=fault) for n, x in enumerate(lines, 1) if len(x) > MAX_LINE]
    lines = ["" if len(line) > MAX_LINE else line for line in lines]
    head = [line[:1000].strip() for line in itertools.islice(filter(str.strip, lines), 20)]
    if long and len(head) < 2:
        raise CaptioningError(f"{path}, {long[0].place}: {fault}. Put each row on its own line.")
    numbered = ((f"line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip())
    tokens = [match["name"] for match in map(_TOKEN.match, head) if match]
    by_space = source.delimiter in ("space", " ")
    looks_spaced = 2 * sum(map(bool, map(_SPACED.match, head))) > len(head)
    if any(map(is_image_name, tokens)) or 2 * len(tokens) > len(head):  # #1.jpg is not enough
        rows = [_token_row(*line) for line in numbered]
        tabbed = [row.place for row in rows if "\t" in row.values.get("caption", "")]
        _warn(path, tabbed, "a second tab was read as a part of the caption")
        return RawTable.of("flickr", path, rows + long, source, Fields())
    if by_space or (looks_spaced and not source.delimiter):
        rows = [_spaced_row(*line, by_space) for line in numbered]
        return RawTable.of("lines", path, rows + long, source, Fields())
    table = _read_delimited(path, lines, source)
    return table._replace(rows=itertools.chain(table.rows, long))


def _token_row(place: str, line: str) -> Row:
    if not (match := _TOKEN.match(line)):
        return Row(place, {}, fault="it is not name#number and a caption")
    gap = match["gap"] or "\t"
    caption = '"' * bool(match["quote"] and not match["closed"]) + match["caption"].strip(f"{gap} ")
    saved_as_csv = match["quote"] or gap != "\t" or '""' in caption
    if saved_as_csv and re.fullmatch(r'"(?:[^"]|"")*+"', caption):
        caption = caption[1:-1].replace('""', '"')
    return Row(place, {"image": match["name"], "caption": caption})


def _spaced_row(place: str, line: str, any_name: bool) -> Row:
    if match := _SPACED.match(line) or (any_name and re.match(r"(\S+)\s+(.*)", line)):
        return Row(place, {"image": match[1], "caption": match[2]})
    return Row(place, {}, fault="it is not a name, a space and a caption")


def _warn(path: Path, places: list[str], text: str) -> None:
    if places:
        log.warning("%s: on %d of its lines, from %s, %s.", path, len(places), places[0], text)


def _read_delimited(path: Path, lines: list[str], source: Source) -> RawTable:
    sample = [line[:1000] for line in lines[:200]]
    delimiter = _delimiter(path, sample, source.delimiter)
    rests = [line.partition(delimiter)[2] for line in sample if line.strip(f"{delimiter} ")]
    spaced = delimiter in ",;" and 2 * sum(rest.startswith(" ") for rest in rests) > len(rests)
    header, body = split_header(path, list(_cells(path, lines, delimiter, spaced)), source)
    keys = column_names(header)
    chosen = fields.choose(path, [as_row(keys, *line) for line in fields.sample_of(body)], source)
    caption = keys.index(chosen.captions[0][0])
    ragged = any(len(cells) < len(header) for _, cells in body[:50])  # so it was typed by hand

    def rows() -> Iterator[Row]:
        rejoined = []
        for number, cells in body:
            extra = _overflow(cells, header, caption, ragged)
            if extra and len(chosen.captions) > 1:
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

    return RawTable("table", path, rows(), chosen)


def column_names(header: list[str]) -> list[str]:
    """A blank or repeated name gets its column's number, as in text#3."""
    uses = Counter(names := [name.strip() for name in header])
    return [x if x and uses[x] == 1 else f"{x}#{n}" for n, x in enumerate(names, 1)]


def as_row(keys: list[str], number: int, cells: list[str]) -> Row:
    texts = itertools.chain((_NO_FORMULA.sub("", cell) for cell in cells), itertools.repeat(""))
    return Row(f"line {number}", dict(zip(keys, texts, strict=False)))


def _delimiter(path: Path, sample: list[str], given: str | None) -> str:
    """The one that sets most file names apart, and then the one that gives the most even rows."""
    text = "\n".join(sample)

    def fit(delimiter: str) -> tuple[int, float]:
        cells = (cell.strip('" ') for line in sample for cell in line.split(delimiter))
        names = sum(is_image_name(cell) and set(cell).isdisjoint(DELIMITERS) for cell in cells)
        return names, pattern_score(text, SimpleDialect(delimiter, '"', ""))

    delimiter = "\t" if given in ("tab", r"\t") else given
    delimiter = delimiter or max((x for x in DELIMITERS if x in text), key=fit, default="")
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise CaptioningError(
            f"{path}: cannot tell what separates image names from captions. Give --delimiter "
            "one character, or the word tab or space. If the names are in another file, give "
            "the folder."
        )
    return delimiter


def _cells(path: Path, lines: list[str], delimiter: str, spaced: bool) -> Iterator[Line]:
    """Parses CSV, but a line with a stray quotation mark stands alone.

    If `spaced`, a space follows each delimiter.
    """
    start, unclosed = 0, []
    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced)
    while (first := start) < len(lines):
        reader = parse((f"{lines[n]}\n" for n in range(first, len(lines))), strict=True)
        with contextlib.suppress(csv.Error):
            for cells in reader:
                inner = (x for cell in cells for x in cell.split("\n")[1:] if delimiter in x)
                if any(is_image_name(cell) for line in inner for cell in line.split(delimiter)):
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
    """Without the blank cells at the end."""
    return max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _overflow(cells: list[str], header: list[str], caption: int, ragged: bool) -> int:
    """How many cells after the caption's are the rest of it, as its commas were not quoted."""

    def continues(pair: tuple[str, str]) -> bool:
        before, cell = pair
        if before[-1:].isdecimal() and re.match(r"\d+( +\w|\W*$)", cell):  # as in 1,5
            return True
        word = cell.strip().lower()
        return cell[:1] == " " and word not in ("", *SPLIT_NAMES) and not is_image_name(word)

    width, uneven = _width(header) or len(header), ragged or len(cells) != len(header)
    if not uneven and width == len(header):
        return 0
    sure = max(_width(cells) - width, 0) if uneven else 0  # else it is a column with no name
    likely = len(list(itertools.takewhile(continues, itertools.pairwise(cells[caption:]))))
    return max(sure, likely if ragged else min(likely, len(cells) - width))


def split_header(path: Path, lines: list[Line], source: Source) -> tuple[list[str], list[Line]]:
    """The column names, blank if the table has none, and the rows below them. Titles go."""
    lines = [line for line in lines if _width(line[1])]
    wanted = re.compile(re.escape(fields.plain(source.image_column or "")) or IMAGE)
    wide = [(n, cells) for n, (_, cells) in enumerate(lines[:50]) if _width(cells) > 1]
    by_number = (source.image_column or "").isdecimal()
    starts = [n for n, cells in wide if any(map(is_image_name, cells))]  # of the data
    starts += [n + 1 for n, cells in wide if named(wanted, cells) and named(CAPTION, cells)]
    starts.sort()  # the earliest of those sure signs, and failing them the weaker ones
    starts += [n + 1 for n, cells in wide if named(wanted, cells) and not by_number]
    starts += [n for n, cells in wide if any(map(_DATA.match, cells))]
    if not starts:
        raise CaptioningError(
            f"{path} has no row with an image's name and a caption. Write rows like a.jpg,a dog; "
            "if another character separates them, give it as --delimiter."
        )
    start = starts[0]
    width = min((_width(cells) for n, cells in wide if n >= start), default=0)
    above = lines[start - 1][1] if start else []
    is_header = _width(above) >= width or (named(wanted, above) and _width(above) > 1)
    if not is_header or any(map(is_image_name, above)):
        return [""] * width, lines[start:]
    names = above[: _width(above)]  # files that were joined end to end repeat them
    return above, [line for line in lines[start:] if line[1][: len(names)] != names]

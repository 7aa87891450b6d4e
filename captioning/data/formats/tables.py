"""CSV and its relatives, lines of names and captions, and Excel, as rows."""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import clevercsv

from captioning.config.settings import Source
from captioning.data.dataset import SPLIT_NAMES
from captioning.data.formats import fields
from captioning.data.formats.fields import CAPTION, IMAGE, Fields, RawTable, Row, named
from captioning.data.images import SUFFIXES, is_image_name
from captioning.system.console import log
from captioning.system.errors import CaptioningError

Line = tuple[int, list[str]]  # its number, and its cells

MAX_LINE = 100_000  # characters
SUFFIX = f"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
# Flickr8k-CN has #zhc#0. A spreadsheet may have changed the tab, and added quotation marks.
_TOKEN = re.compile(
    r'(?P<quote>"?)(?P<name>[^\t"]{1,255}?\.[\w.]{1,12}|[\w-]{1,255})(?:#[a-z]+)?#\d+(?P<closed>"?)'
    r"(?: *(?P<gap>[\t,;|])|[ \xa0]+|$)(?P<caption>.*)"
)
_SPACED = re.compile(
    rf"([^\t,;|\"]{{1,255}}?{SUFFIX}|(?=[\w./-]*\d)[\w./-]{{1,255}}+(?![^\t,;|]*{SUFFIX}))"
    r"[ \xa0]+(?![\s,;|])(.*)"
)
_DATA = re.compile(r"\s*\d|\S*\d\S*$|\s*(\S+\s+){2}\S")  # an id or a sentence, so no header
_NO_FORMULA = re.compile(r"^'(?=\s*[-=+@])")  # as a spreadsheet, and we, keep a cell as text


def read_delimited(path: Path, lines: list[str], source: Source) -> RawTable:
    fault = f"it is over the limit of {MAX_LINE:,} characters for a line"
    long = [Row(f"line {n}", {}, fault=fault) for n, x in enumerate(lines, 1) if len(x) > MAX_LINE]
    lines = ["" if len(line) > MAX_LINE else line for line in lines]
    head = [line[:1000].strip() for line in itertools.islice(filter(str.strip, lines), 20)]
    if long and len(head) < 2:
        raise CaptioningError(f"{path}, {long[0].place}: {fault}. Put each row on its own line.")
    numbered = ((f"line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip())
    tokens = [match["name"] for match in map(_TOKEN.match, head) if match]
    by_space = source.delimiter in ("space", " ")
    if any(map(is_image_name, tokens)) or 2 * len(tokens) > len(head):  # #1.jpg is not enough
        rows = [_token_row(*line) for line in numbered]
        tabbed = [row.place for row in rows if "\t" in row.values.get("caption", "")]
        _warn(path, tabbed, "a second tab was read as a part of the caption")
        return RawTable.of("flickr", path, rows + long, source, Fields())
    if by_space or (
        not source.delimiter and 2 * sum(map(bool, map(_SPACED.match, head))) > len(head)
    ):
        table = RawTable.of(
            "lines", path, [_spaced_row(*x, by_space) for x in numbered], source, Fields()
        )
    else:
        table = _delimited(path, lines, source)
    chosen = table.fields._replace(uses=table.fields.uses | {"delimiter"})
    return table._replace(rows=itertools.chain(table.rows, long), fields=chosen)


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


def _delimited(path: Path, lines: list[str], source: Source) -> RawTable:
    sample = [line[:1000] for line in lines[:200]]
    mark = _delimiter(path, "\n".join(sample)[:50_000], source.delimiter)
    seconds = [line.partition(mark)[2] for line in sample if line.strip(f"{mark} ")]
    spaced = mark in ",;" and 2 * sum(x.startswith(" ") for x in seconds) > len(seconds)
    header, body = split_header(path, list(_cells(path, lines, mark, spaced)), source)
    keys = keys_of(header)
    chosen = fields.choose(path, [as_row(keys, *line) for line in fields.spread(body)], source)
    caption = keys.index(chosen.captions[0][0])
    typed = any(len(cells) < len(header) for _, cells in body[:50])  # a program writes every cell

    def joined(line: str, a: str, b: str) -> str:
        return a + mark + " " * (spaced and f"{a[-9:]}{mark}{b[:9]}" not in line) + b

    def rows() -> Iterator[Row]:
        rejoined = []
        for number, cells in body:
            if (spill := _spill(cells, header, caption, typed)) and len(chosen.captions) > 1:
                fault = "it has more fields than the header; put its captions in quotes"
                yield Row(f"line {number}", {}, fault=fault)
                continue
            if spill:
                part, join = slice(caption, caption + spill + 1), joined
                cells[part] = [
                    functools.reduce(functools.partial(join, lines[number - 1]), cells[part])
                ]
                rejoined.append(f"line {number}")
            yield as_row(keys, number, cells)
        _warn(path, rejoined, f"a {mark!r} outside quotes was read as a part of the caption")

    return RawTable("table", path, rows(), chosen)


def keys_of(header: list[str]) -> list[str]:
    uses = Counter(names := [name.strip() for name in header])
    return [x if x and uses[x] == 1 else f"{x}#{n}" for n, x in enumerate(names, 1)]


def as_row(keys: list[str], number: int, cells: list[str]) -> Row:
    texts = itertools.chain((_NO_FORMULA.sub("", cell) for cell in cells), itertools.repeat(""))
    return Row(f"line {number}", dict(zip(keys, texts, strict=False)))


def _delimiter(path: Path, sample: str, given: str | None) -> str:
    delimiter = "\t" if given in ("tab", r"\t") else given
    if delimiter is None:  # the mark beside the images' names, if they all have the same one
        marks = set(re.findall(rf'{SUFFIX}"? ?([,;\t|])', sample))
        marks = marks or set(re.findall(rf'([,;\t|])[^,;\t|\n]*{SUFFIX}"? *$', sample, re.M))
        dialect = None if len(marks) == 1 else clevercsv.Sniffer().sniff(sample, list(",;\t|"))
        delimiter = marks.pop() if len(marks) == 1 else dialect.delimiter if dialect else ""
    if not delimiter or len(delimiter) != 1 or delimiter in '"\r\n':
        raise CaptioningError(
            f"{path}: cannot tell what separates image names from captions. Give --delimiter "
            "one character, or the word tab or space. If the names are in another file, give "
            "the folder."
        )
    return delimiter


def _cells(path: Path, lines: list[str], mark: str, spaced: bool) -> Iterator[Line]:
    """Past the stray quotation marks of typed files. If `spaced`, a space follows each mark."""
    start, unclosed = 0, []

    def parsed(part: Iterable[str], **options: Any) -> Any:
        return csv.reader(part, delimiter=mark, skipinitialspace=spaced, **options)

    while (first := start) < len(lines):
        reader = parsed((f"{lines[n]}\n" for n in range(first, len(lines))), strict=True)
        try:
            for cells in reader:
                later = (line for cell in cells for line in cell.split("\n")[1:] if mark in line)
                if any(is_image_name(cell) for line in later for cell in line.split(mark)):
                    break  # a quotation mark has swallowed the next rows
                yield start + 1, cells
                start = first + reader.line_num
        except csv.Error:
            pass
        if start < len(lines):  # this line's quotation marks are not CSV's, so it stands alone
            closed = lines[start].count('"') % 2 == 0
            cells = next(parsed([lines[start]], quoting=0 if closed else csv.QUOTE_NONE))
            unclosed += [] if closed else [f"line {start + 1}"]
            yield (start := start + 1), cells if closed else [x.strip('"') for x in cells]
    _warn(path, unclosed, "a quotation mark is never closed. Each was read as a row of its own")


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((n + 1 for n, cell in enumerate(cells) if cell.strip()), default=0)]


def _spill(cells: list[str], header: list[str], caption: int, typed: bool) -> int:
    """How many cells after the caption's are the rest of it, as its commas were not quoted."""

    def goes_on(pair: tuple[str, str]) -> bool:
        before, cell = pair
        if before[-1:].isdecimal() and re.match(r"\d+( +\w|\W*$)", cell):  # as in 1,5
            return True
        word = cell.strip().lower()
        return cell[:1] == " " and word not in ("", *SPLIT_NAMES) and not is_image_name(word)

    width, spare = len(_trimmed(header) or header), len(cells) - len(header)
    if not (typed or spare or width < len(header)):
        return 0
    sure = max(len(_trimmed(cells)) - width, 0) if typed or spare else 0  # a column may be unnamed
    likely = len(list(itertools.takewhile(goes_on, itertools.pairwise(cells[caption:]))))
    return max(sure, likely if typed else min(likely, len(cells) - width))


def split_header(path: Path, lines: list[Line], source: Source) -> tuple[list[str], list[Line]]:
    """The column names, blank if the table has none, and the rows below them. Titles go."""
    lines = [line for line in lines if any(map(str.strip, line[1]))]
    wanted = re.compile(re.escape(fields.plain(source.image_column or "")) or IMAGE)
    wide = [(n, cells) for n, (_, cells) in enumerate(lines[:50]) if len(_trimmed(cells)) > 1]
    by_number = (source.image_column or "").isdecimal()
    starts = itertools.chain(  # of the data, by weaker and weaker signs
        (n + (not any(map(is_image_name, cells))) for n, cells in wide
         if any(map(is_image_name, cells)) or (named(wanted, cells) and named(CAPTION, cells))),
        (n + 1 for n, cells in wide if named(wanted, cells) and not by_number),
        (n for n, cells in wide if any(map(_DATA.match, cells))),
    )  # fmt: skip
    if (start := next(starts, None)) is None:
        raise CaptioningError(
            f"{path} has no row with an image's name and a caption. Write rows like a.jpg,a dog; "
            "if another character separates them, give it as --delimiter."
        )
    width = min((len(_trimmed(cells)) for n, cells in wide if n >= start), default=0)
    above = lines[start - 1][1] if start else []
    known = named(wanted, above) and len(_trimmed(above)) > 1
    if any(map(is_image_name, above)) or not (known or len(_trimmed(above)) >= width):
        return [""] * width, lines[start:]
    repeated = _trimmed(above)  # by files that were joined end to end
    return above, [line for line in lines[start:] if line[1][: len(repeated)] != repeated]

"""Reads an Excel workbook as rows. One table may run over several sheets."""

import contextlib
import zipfile
from pathlib import Path
from typing import NamedTuple

from captioning.config.settings import Source
from captioning.data import unpacking
from captioning.data.dataset import SPLIT_NAMES, split_in
from captioning.data.formats import archives, fields, tables
from captioning.data.formats.fields import NotAnnotations, RawTable, Row
from captioning.system.console import log
from captioning.system.errors import CaptioningError

CELL_BYTES = 50  # the memory that a cell is taken to need, for the limit on unpacking
_REMEDY = "Put the rows to read on one sheet, and save that sheet as a file of its own."


class Sheet(NamedTuple):
    """A sheet that holds image names and captions."""

    title: str
    columns: list[str]
    has_header: bool
    lines: list[tables.Line]
    table: RawTable


def read_workbook(path: Path, source: Source) -> RawTable:
    """Reads every sheet that holds captions, and passes over notes, indexes and the like."""
    contents = _cells_by_sheet(path)
    sheets = _caption_sheets(path, contents, source)
    has_splits = any(sheet.title.strip().lower() in SPLIT_NAMES for sheet in sheets)
    if has_splits or (len(sheets) > 1 and all(split_in(sheet.title) for sheet in sheets)):
        sheets = [sheet for sheet in sheets if split_in(sheet.title)]
        splits = [split_in(sheet.title) for sheet in sheets]
    else:
        splits = [None] * len(sheets)
        _refuse_other_versions(path, sheets)
    titles = [sheet.title for sheet in sheets]
    unread = [title for title, lines in contents.items() if lines and title not in titles]
    if unread:
        log.warning("%s: read the sheets %s, but not %s.", path, titles, unread)
    first = next((sheet for sheet in sheets if sheet.has_header), sheets[0])
    rows = []
    for sheet, split in zip(sheets, splits, strict=True):
        columns = _matching_columns(path, sheet, first)
        for number, cells in sheet.lines:
            values = tables.as_row(columns, number, cells).values
            rows.append(Row(f"sheet {sheet.title}, line {number}", values, split))
    return fields.table_of("excel", path, rows, source)


def _cells_by_sheet(path: Path) -> dict[str, list[tables.Line]]:
    import openpyxl
    from openpyxl.utils.escape import unescape  # Excel stores a carriage return as _x000D_

    sheets: dict[str, list[tables.Line]] = {}
    size = 0
    with archives.refusing_damage(path, KeyError, SyntaxError), zipfile.ZipFile(path) as archive:
        unpacking.limit_unpacking(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with contextlib.closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                lines = sheets[sheet.title] = []
                for number, cells in enumerate(sheet.values, 1):
                    size += CELL_BYTES * len(cells)
                    unpacking.limit_unpacking(path, size)
                    texts = ["" if cell is None else unescape(str(cell)) for cell in cells]
                    lines.append((number, texts))
    return sheets


def _caption_sheets(
    path: Path, contents: dict[str, list[tables.Line]], source: Source
) -> list[Sheet]:
    """Returns the sheets that hold captions. If none does, raises with the longest one's fault."""
    sheets: list[Sheet] = []
    faults: dict[str, CaptioningError] = {}
    for title, lines in contents.items():
        try:
            header, body = tables.split_header(path, lines, source)
            columns = tables.column_names(header)
            above = next((sheet.columns for sheet in sheets if sheet.has_header), [])
            if not any(header) and len(header) <= len(above) and _names_files(body):
                columns = above  # the table goes on from an earlier sheet
            rows = [tables.as_row(columns, *line) for line in fields.sample_of(body)]
            table = fields.table_of("excel", path, rows, source)
        except NotAnnotations as fault:
            faults[title] = fault
        except CaptioningError as fault:
            if _names_files(lines):
                raise
            faults[title] = fault
        else:
            sheets.append(Sheet(title, columns, any(header), body, table))
    if not sheets:
        raise faults[max(faults, key=lambda title: len(contents[title]))]

    def names_captions(sheet: Sheet) -> bool:
        return fields.is_named_as_captions(sheet.table.fields.captions[0])

    def is_data(sheet: Sheet) -> bool:
        same_table = any(names_captions(x) and x.columns == sheet.columns for x in sheets)
        return same_table or bool(split_in(sheet.title)) or _names_files(sheet.lines)

    return fields.narrow(sheets, is_data)


def _names_files(lines: list[tables.Line]) -> bool:
    return any(fields.is_file_name(cell) for _, cells in lines[:50] for cell in cells)


def _matching_columns(path: Path, sheet: Sheet, first: Sheet) -> list[str]:
    """Returns the sheet's column names as `first` spells them, or raises if its table differs."""
    spellings = {fields.plain(name): name for name in first.columns if fields.plain(name)}
    columns = [spellings.get(fields.plain(name), name) for name in sheet.columns]
    if not sheet.has_header and len(columns) <= len(first.columns):
        columns = first.columns
    chosen = first.table.fields
    if not {chosen.image[0], chosen.captions[0][0]} <= set(columns):
        raise CaptioningError(
            f"{path}: the sheets {first.title!r} and {sheet.title!r} could both hold captions, but "
            f"their columns differ. Give them the same header, or choose one with "
            f"--caption-column. Otherwise: {_REMEDY}"
        )
    return columns


def _refuse_other_versions(path: Path, sheets: list[Sheet]) -> None:
    """Sheets about the same images may be more captions, or a draft, a backup or a translation."""
    homes: dict[str, str] = {}  # the title of the first sheet that names each image
    for sheet in sheets:
        column = sheet.columns.index(sheet.table.fields.image[0])
        images = {cells[column] for _, cells in sheet.lines if column < len(cells)} - {""}
        repeated = sorted(images & homes.keys())
        if len(repeated) > max(1, len(images) / 2):
            raise CaptioningError(
                f"{path}: the sheets {homes[repeated[0]]!r} and {sheet.title!r} describe the same "
                f"images, so one may be a draft or a translation of the other. {_REMEDY}"
            )
        homes = dict.fromkeys(images, sheet.title) | homes

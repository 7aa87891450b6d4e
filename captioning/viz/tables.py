"""Writes a table as plain text, Markdown, CSV or LaTeX. Fields are escaped in each notation."""

import csv
import io
import re
import textwrap
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from captioning.system.console import as_markdown

# A figure as `figure_text` writes it, such as 1,000 or 93.2 ± 2.7 (SD 0.6).
NUMBER = re.compile(r"(?P<mean>[-+]?[\d.,]+|n/a)( ± (?P<margin>[\d.]+))?( \(SD (?P<SD>[\d.]+)\))?")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        """Returns aligned columns for a terminal. A minus sign becomes a hyphen, for Windows."""
        lines = [[field.replace("−", "-") for field in line] for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def markdown(self) -> str:
        def line(fields: list[str]) -> str:
            return f"| {' | '.join(map(as_markdown, fields))} |\n"

        return "".join(map(line, [self.header, ["---"] * len(self.header), *self.rows]))

    def csv(self) -> str:
        """Returns the table as CSV. A mean, its margin and its SD get a column each."""
        columns = zip(self.header, *self.rows, strict=True)
        split = [part for title, *fields in columns for part in _csv_columns(title, fields)]
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows(zip(*split, strict=True))
        return out.getvalue()


def _csv_columns(title: str, fields: Sequence[str]) -> list[list[str]]:
    """Returns the CSV columns, each with its title first, for one column of a table."""
    means, extras = [], {"margin": [""] * len(fields), "SD": [""] * len(fields)}
    for row, field in enumerate(fields):
        number = NUMBER.fullmatch(field)
        means.append(number["mean"].replace(",", "") if number else _no_formula(field))
        for name, column in extras.items():
            column[row] = (number and number[name]) or ""
    titled = {title: means} | {f"{title} {name}": x for name, x in extras.items() if any(x)}
    return [[_no_formula(heading), *column] for heading, column in titled.items()]


def figure_text(figure: float | Mapping[str, Any] | None, digits: int = 1, sign: str = "") -> str:
    """Formats a count, a number, or a mapping with a `mean`, a `margin` and perhaps an `sd`."""
    if isinstance(figure, int):
        return f"{figure:,}"
    if not isinstance(figure, Mapping):
        return "n/a" if figure is None else f"{figure:{sign}z,.{digits}f}"
    text = figure_text(figure["mean"], digits, sign)
    if figure["margin"] is not None:
        text += f" ± {figure['margin']:.{digits}f}"
    if figure.get("sd") is not None:
        text += f" (SD {figure['sd']:.{digits}f})"
    return text


def csv_line(fields: list[str]) -> str:
    """Returns one row of CSV, without a line ending."""
    out = io.StringIO()
    csv.writer(out).writerow(map(_no_formula, fields))
    return out.getvalue().removesuffix("\r\n")


def _no_formula(field: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{field}" if field.lstrip().startswith(tuple("=+-@")) else field


LATEX_LINE = 30  # characters, after which a field wraps
_ESCAPED = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "…": r"\dots{}",
}


def latex_table(content: Table, setup: Container[str] = (), note: str = "") -> str:
    """Returns the table as LaTeX, for a document that loads booktabs.

    A column named in `setup` becomes a note under the table if all rows have the same value, and
    `note` follows those. If the document loads graphicx, a table that is too wide shrinks to fit.
    """
    columns = list(zip(content.header, *content.rows, strict=True))
    notes = [column for column in columns if column[0] in setup and len(set(column[1:])) == 1]
    columns = [column for column in columns if column not in notes]
    fields = zip(*map(_latex_column, columns), strict=True)
    header, *rows = (" & ".join(line) + r" \\" for line in fields)
    lines = [
        r"{\footnotesize\setlength{\tabcolsep}{3.5pt}\providecommand{\resizebox}[3]{#3}\noindent",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{''.join(map(_alignment, columns))}@{{}}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}"),
    ]
    if notes:
        shared = "; ".join(f"{title}: {value}" for title, value, *_ in notes)
        note = f"{shared[0].upper()}{shared[1:]}. {note}".rstrip()
    if note:
        lines.append(rf"\par\smallskip\noindent {_escaped(note)}")
    return "\n".join(lines) + "\\par}\n"


def with_minus(field: str) -> str:
    """Replaces the hyphen of a negative number with a minus sign. Other text is unchanged."""
    return field.replace("-", "−") if NUMBER.fullmatch(field) else field


def _escaped(text: str) -> str:
    return with_minus(text).translate(str.maketrans(_ESCAPED))


def _alignment(column: Sequence[str]) -> str:
    return "r" if all(map(NUMBER.fullmatch, column[1:])) else "l"


def _latex_column(column: Sequence[str]) -> list[str]:
    """Returns a column's cells as LaTeX, with the heading wrapped to the width of the fields."""
    title, *fields = column
    side, width = _alignment(column), min(LATEX_LINE, max(9, *map(len, fields)))

    def stacked(lines: Sequence[str], anchor: str) -> str:
        text = r"\\".join(map(_escaped, lines))
        begin = rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}"
        return rf"{begin}{text}\end{{tabular}}" if len(lines) > 1 else text

    heading = stacked(textwrap.wrap(title, width, break_long_words=False), "b")
    return [heading, *(stacked(textwrap.wrap(field, LATEX_LINE), "t") for field in fields)]

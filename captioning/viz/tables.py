"""One table in several notations. Whatever a field holds stays text in each."""

import csv
import io
import re
import textwrap
from collections.abc import Container, Sequence
from typing import NamedTuple

NUMBER = re.compile(r"[-+]?[\d.,]+( ± [\d.]+)?")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        """With a plain minus sign, which Windows' code pages have."""
        lines = [[field.replace("−", "-") for field in line] for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def markdown(self) -> str:
        def line(fields: list[str]) -> str:
            escaped = (re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", field) for field in fields)
            return f"| {' | '.join(escaped)} |\n"

        return "".join(map(line, [self.header, ["---"] * len(self.header), *self.rows]))

    def csv(self) -> str:
        """A mean and its margin get a column each, and no field can start a formula."""
        paired = [
            all(NUMBER.fullmatch(c) and "±" in c for c in column)
            for column in zip(*self.rows, strict=True)
        ]
        writer = csv.writer(out := io.StringIO(), lineterminator="\n")
        for line in (self.header, *self.rows):
            fields = []
            for field, pair in zip(line, paired, strict=False):
                if pair:
                    fields += (
                        [field, f"{field} margin"] if line is self.header else field.split(" ± ")
                    )
                elif NUMBER.fullmatch(field):
                    fields.append(field.replace(",", ""))
                else:
                    fields.append(_no_formula(field))
            writer.writerow(fields)
        return out.getvalue()


def csv_line(fields: list[str]) -> str:
    """Without its line end."""
    csv.writer(out := io.StringIO()).writerow(map(_no_formula, fields))
    return out.getvalue().removesuffix("\r\n")


def _no_formula(field: str) -> str:
    return f"'{field}" if field.lstrip().startswith(tuple("=+-@")) else field


PAGE, GAP, NARROWEST = 340, 7, 45  # pt: the line, the space between columns, a column of text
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


def latex_table(content: Table, setup: Container[str] = ()) -> str:
    """A column named in `setup` becomes a note if it has one value. What is too wide is split."""
    columns = [list(column) for column in zip(content.header, *content.rows, strict=True)]
    notes = [c for c in columns if c[0] in setup and len(set(c[1:])) == 1]
    columns = [column for column in columns if column not in notes]
    keys = columns[: 2 if len(columns) > 1 and columns[1][0] in setup else 1]
    parts = [list(keys)]
    for column in columns[len(keys) :]:
        if len(parts[-1]) > len(keys) and _room([*parts[-1], column]) < NARROWEST + 25:
            parts.append(list(keys))
        parts[-1].append(column)
    blocks = [_tabular(part) for part in parts]
    if notes:
        blocks.append(_escaped("; ".join(f"{c[0]}: {c[1]}" for c in notes).capitalize()) + ".")
    opening = r"{\footnotesize\setlength{\tabcolsep}{3.5pt}\noindent"
    return opening + "\n" + "\n\\par\\smallskip\\noindent\n".join(blocks) + "}\n"


def _escaped(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPED))


def _width(text: str) -> float:
    """In pt, in Computer Modern at 8 pt, and on the wide side."""
    narrow, wide = len(re.findall(r"[ .,ilft()-]", text)), len(re.findall(r"[^ -?a-ln-vx-z]", text))
    return 4.7 * len(text) - 1.3 * narrow + 4 * wide


def _is_text(column: Sequence[str]) -> bool:
    return not all(NUMBER.fullmatch(field) or field == "n/a" for field in column[1:])


def _heading(column: Sequence[str]) -> list[str]:
    longest = max(9, *map(len, column[1:]))
    return textwrap.wrap(column[0], longest, break_long_words=False)


def _natural(column: Sequence[str]) -> float:
    return max(map(_width, [*_heading(column), *column[1:]]))


def _room(columns: Sequence[Sequence[str]]) -> float:
    """The width that each long column of text may have."""
    long = [column for column in columns if _is_text(column) and _natural(column) > NARROWEST + 25]
    fixed = sum(_natural(column) for column in columns if column not in long)
    spare = PAGE - GAP * (len(columns) - 1) - fixed
    return spare / len(long) if long else spare + NARROWEST + 25


def _tabular(columns: Sequence[Sequence[str]]) -> str:
    room = max(_room(columns), NARROWEST)

    def fields(column: Sequence[str]) -> list[str]:
        side = "l" if _is_text(column) else "r"
        lines = r"\\".join(map(_escaped, _heading(column)))
        heading = rf"\shortstack[{side}]{{{lines}\strut}}"
        if side == "r" or _natural(column) <= room:
            return [heading, *map(_escaped, column[1:])]
        broken = (_breakable(field) for field in column[1:])
        return [
            heading,
            *(rf"\parbox[t]{{{room:.0f}pt}}{{\raggedright {x}\strut}}" for x in broken),
        ]

    header, *rows = (" & ".join(line) + r" \\" for line in zip(*map(fields, columns), strict=True))
    sides = "".join("l" if _is_text(column) else "r" for column in columns)
    begin = rf"\begin{{tabular}}{{@{{}}{sides}@{{}}}}"
    return "\n".join(
        [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    )


def _breakable(text: str) -> str:
    """A long word may be broken anywhere, though LaTeX will prefer a hyphen or a space."""
    words = re.split(r"([ -])", text)
    return "".join((r"\penalty500{}" if len(w) > 7 else "").join(map(_escaped, w)) for w in words)

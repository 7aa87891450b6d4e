"""A table in LaTeX that fits the 345 pt of `article`, and needs no package but booktabs."""

import re
import textwrap
from collections.abc import Container, Sequence

from captioning.viz.tables import NUMBER, Table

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


def table(content: Table, setup: Container[str] = ()) -> str:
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

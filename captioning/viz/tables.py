"""One table in several notations. Whatever a cell holds stays text in each."""

import csv
import io
import re
from typing import NamedTuple

_LATEX = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "±": r"$\pm$",
    "−": "$-$",
}
_NUMBER = re.compile(r"[-+]?[\d.,]+( ± [\d.]+)?")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            escaped = (re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", cell) for cell in cells)
            return f"| {' | '.join(escaped)} |\n"

        return "".join(map(line, [self.header, ["---"] * len(self.header), *self.rows]))

    def latex(self) -> str:
        """Needs the booktabs package."""
        header, *rows = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in line) + r" \\"
            for line in (self.header, *self.rows)
        )
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def csv(self) -> str:
        """A mean and its margin get a column each, and no cell can start a formula."""
        paired = [
            all(_NUMBER.fullmatch(c) and "±" in c for c in column)
            for column in zip(*self.rows, strict=True)
        ]
        writer = csv.writer(out := io.StringIO(), lineterminator="\n")
        for line in (self.header, *self.rows):
            cells = []
            for cell, pair in zip(line, paired, strict=False):
                if pair:
                    cells += [cell, f"{cell} margin"] if line is self.header else cell.split(" ± ")
                elif _NUMBER.fullmatch(cell):
                    cells.append(cell.replace(",", ""))
                else:
                    cells.append("'" * cell.lstrip().startswith(tuple("=+-@")) + cell)
            writer.writerow(cells)
        return out.getvalue()

"""One table in several notations. Whatever a field holds stays text in each."""

import csv
import io
import re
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

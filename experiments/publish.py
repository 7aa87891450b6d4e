"""Writes the tables in docs/ from the small result files in experiments/results/.

A page marks each place with `<!-- name -->` and `<!-- /name -->`.
"""

import re
from pathlib import Path
from typing import Any

from captioning import files
from captioning.comparison import findings
from captioning.viz.tables import Table
from experiments import variance

ROOT = Path(__file__).parents[1]


def result(name: str) -> Any:
    return files.read_json(ROOT / "experiments" / "results" / f"{name}.json")


def family(study: Any) -> Table:
    rows = [
        [
            cell["arm"],
            findings.interval(cell["scores"]["cider"]),
            findings.number(cell, "objects_right", 0),
            *(findings.number(cell["grounding"]["generated"], key, 2) for key in ("mass", "peak")),
        ]
        for cell in sorted(study["cells"], key=lambda cell: cell["arm"].split()[1:])
    ]
    return Table(["model", "CIDEr", "every object right, %", "mass in box", "peak in box"], rows)


def tables() -> dict[str, Table]:
    coco = result("coco-sample")
    return {
        "coco-scores": findings.scores(coco, ("bleu4", "cider")),
        "coco-differences": findings.differences(coco),
        "coco-grounding": findings.grounding(coco),
        "coco-grounding-references": findings.grounding(coco, "references"),
        "coco-captions": findings.captions(coco),
        "family": family(result("scenes")),
        "variance": variance.table(result("variance")),
    }


def pages() -> dict[Path, str]:
    """Each page, as it should be."""
    content = tables()
    place = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- /\1 -->", re.S)
    return {
        page: place.sub(
            lambda m: f"<!-- {m[1]} -->\n{content[m[1]].markdown()}<!-- /{m[1]} -->",
            files.read_text(page),
        )
        for page in (ROOT / "docs").glob("*.md")
    }


if __name__ == "__main__":
    for page, text in pages().items():
        files.write_text(page, text)

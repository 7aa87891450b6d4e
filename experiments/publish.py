"""Writes the tables in docs/ from the small result files in experiments/results/.

A page marks each place with `<!-- name -->` and `<!-- /name -->`.
"""

import re
from pathlib import Path
from typing import Any

from captioning.comparison import findings
from captioning.system import files
from captioning.viz.tables import Table
from experiments import decoders, faithfulness, variance

ROOT = Path(__file__).parents[1]
# BLEU-1, BLEU-4 and METEOR of Xu et al. 2015 on Flickr8k.
PAPER = {"soft": ["67", "19.5", "18.93"], "hard": ["67", "21.3", "20.30"]}


def result(name: str) -> Any:
    return files.read_json(ROOT / "experiments" / "results" / f"{name}.json")


def family(study: Any) -> Table:
    rows = [
        [
            row["arm"],
            findings.interval(row["scores"]["cider"]),
            findings.number(row, "objects_right", 0),
            *(findings.number(row["grounding"]["generated"], key, 2) for key in ("mass", "peak")),
        ]
        for row in sorted(study["cells"], key=lambda row: row["arm"].split()[1:])
    ]
    return Table(["model", "CIDEr", "every object right, %", "mass in box", "peak in box"], rows)


def overview(study: Any) -> Table:
    rows = [
        [
            row["arm"],
            *(findings.interval(row["scores"][name]) for name in ("cider", "bleu4")),
            *(findings.number(row["grounding"]["references"], key, 2) for key in ("mass", "swap")),
            *(findings.number(row, key, 1) for key in ("cells_read", "chair_i")),
        ]
        for row in study["cells"]
    ]
    titles = ["CIDEr", "BLEU-4", "mass in box", "swap test", "cells read", "invented objects, %"]
    return Table(["model", *titles], rows)


def flickr(study: Any, paper: bool) -> Table:
    rows = []
    for row in sorted(
        study["cells"], key=lambda row: ("reward" in row["arm"], "hard" in row["arm"])
    ):
        bleu1, bleu4, cider = (
            findings.interval(row["scores"][name]) for name in ("bleu1", "bleu4", "cider")
        )
        rows.append([row["arm"], bleu1, bleu4, findings.number(row, "meteor", 1), cider])
    if paper:
        rows += [[f"{arm}, Xu et al.", *scores, "n/a"] for arm, scores in PAPER.items()]
    return Table(["model", "BLEU-1", "BLEU-4", "METEOR", "CIDEr"], rows)


def tables() -> dict[str, Table]:
    return {
        "family": family(result("scenes")),
        "variance": variance.table(result("variance")),
        "flickr-scores": flickr(result("flickr8k"), paper=True),
        "flickr-reward": flickr(result("flickr8k-reward"), paper=False),
        "decoders": decoders.table(result("held-out")),
        "best-scores": overview(result("coco-wide-best")),
        **faithfulness.tables(result("faithfulness")),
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
    decoders.plot(result("held-out"), ROOT / "experiments" / "results" / "samples.png")

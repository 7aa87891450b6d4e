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
PAIRS = [("soft", "hard"), ("soft", "none"), ("hard", "none"), ("hard", "random")]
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


def beside_the_paper(study: Any) -> Table:
    rows = []
    for row in study["cells"]:
        bleu1, bleu4, cider = (
            findings.interval(row["scores"][name]) for name in ("bleu1", "bleu4", "cider")
        )
        rows.append([f"{row['arm']}, here", bleu1, bleu4, findings.number(row, "meteor", 1), cider])
    rows += [[f"{arm}, Xu et al.", *scores, "n/a"] for arm, scores in PAPER.items()]
    return Table(["model", "BLEU-1", "BLEU-4", "METEOR", "CIDEr"], rows)


def tables() -> dict[str, Table]:
    coco, flickr = result("coco-sample"), result("flickr8k")
    most = max(row["train_images"] for row in coco["cells"])
    largest = {"cells": [row for row in coco["cells"] if row["train_images"] == most]}
    pairs = [pair for pair in coco["differences"] if (pair["first"], pair["second"]) in PAIRS]
    return {
        "coco-scores": findings.scores(coco, ("bleu4", "cider")),
        "coco-differences": findings.differences({"differences": pairs}),
        "coco-grounding": findings.grounding(largest),
        "coco-grounding-references": findings.grounding(largest, "references"),
        "coco-captions": findings.captions(largest),
        "flickr-scores": beside_the_paper(flickr),
        "flickr-differences": findings.differences(flickr),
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

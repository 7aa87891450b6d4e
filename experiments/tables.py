"""Makes the tables in the README and the docs from the committed results.

In a page, a table stands between the comments <!-- NAME --> and <!-- /NAME -->.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

from captioning.system import files
from captioning.viz.tables import Table, figure_text
from experiments import (
    coco_tables,
    demo_tables,
    estimators,
    faithfulness_tables,
    flickr8k_search,
    flickr8k_tables,
    paper_search,
    recipe,
    speed_tables,
    trials,
)
from experiments.study_results import READOUTS, Results

ROOT = Path(__file__).parents[1]
DOCS = ("results.md", "flickr8k.md", "faithfulness.md", "performance.md")
PAGES = (
    ROOT / "README.md",
    ROOT / "captioning" / "demo" / "README.md",
    *(ROOT / "docs" / name for name in DOCS),
)
MARKED = re.compile(r"(<!-- (\S+) -->\n).*?(<!-- /\2 -->)", re.DOTALL)


def _ladder() -> Table:
    rows = [
        [decoder, name, f"{x['variance']:.3g}"]
        + [figure_text(x[key]) for key in ("milliseconds", "seeds", "cider")]
        for decoder, rungs in estimators.measured().items()
        for name, x in rungs.items()
    ]
    return Table(["decoder", "rung", "variance", "ms a step", "seeds", "CIDEr, one cell"], rows)


def _recipe() -> Table:
    runs, rows = trials.read("recipe"), []
    for size in sorted({run["settings"]["train_images"] for run in runs}):
        here = [run for run in runs if run["settings"]["train_images"] == size]
        soft, hard = ([x for x in here if x["settings"]["attention"] == k] for k in recipe.KINDS)
        columns = (soft, "expected"), (hard, "argmax"), (hard, "expected"), (hard, "marginal")
        means = [fmean(run["cider"][readout] for run in arm) for arm, readout in columns]
        rows.append([f"{size:,}", str(len(soft)), *map(figure_text, means)])
    hard_columns = [f"hard, {READOUTS[x]}" for x in ("argmax", "expected", "marginal")]
    return Table(["training images", "seeds", "soft", *hard_columns], rows)


TABLES: dict[str, Callable[[], Table]] = {
    "search": paper_search.SEARCH.table,
    "flickr8k-search": flickr8k_search.SEARCH.table,
    "ladder": _ladder,
    "recipe": _recipe,
    "faithfulness": faithfulness_tables.table,
    "demo-best": demo_tables.on_test,
    "demo-best-validation": demo_tables.on_validation,
    **speed_tables.TABLES,
}


def published() -> dict[str, str]:
    """Returns every table as Markdown, by the name of its mark, from the committed results."""
    found = {mark: table().markdown() for mark, table in TABLES.items()}
    for study in (coco_tables, flickr8k_tables):
        found |= study.of_study(Results(study.COMMITTED))
    return found


def filled(page: str, tables: Mapping[str, str]) -> str:
    """Returns the text of a page with each of its tables replaced by the one in `tables`."""
    return MARKED.sub(lambda mark: mark[1] + tables[mark[2]] + mark[3], page)


def publish() -> None:
    tables = published()
    for page in PAGES:
        files.write_text(page, filled(files.read_text(page), tables))

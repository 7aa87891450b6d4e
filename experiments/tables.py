"""Makes the tables in the README and the docs from the committed results.

In a page, a table stands between the comments <!-- NAME --> and <!-- /NAME -->.
"""

import re
from pathlib import Path
from statistics import fmean

from captioning.evaluation.statistics import interval
from captioning.system import files
from captioning.viz.tables import Table, figure_text
from experiments import estimators, paper_search, recipe, speed_tables, trials
from experiments.study_results import Results

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "performance.md")
MARKED = re.compile(r"(<!-- (\S+) -->\n).*?(<!-- /\2 -->)", re.DOTALL)

ARMS = {
    "soft": "Our default, soft",
    "hard": "Our default, hard",
    "paper-soft": "The paper's soft model",
    "paper-hard": "The paper's hard model",
    "xu-hard": "The paper's decoder, with our baseline",
    "none": "No attention",
    "random": "A random cell",
}
READOUTS = {
    "argmax": "one cell",
    "sample": "one cell",
    "expected": "expected context",
    "marginal": "marginal",
}
PAIRS = [  # each is a soft arm, and the arm whose score is subtracted from it
    ("soft", "hard"),
    ("paper-soft", "paper-hard"),
    ("paper-soft", "xu-hard"),
    ("soft", "paper-soft"),
    ("soft", "none"),
]


def of_study(results: Results) -> dict[str, str]:
    return {"headline": _headline(results), "study": _runs(results).markdown()}


def _headline(results: Results) -> str:
    cider = results.scores("cider")
    columns = list(dict.fromkeys(READOUTS.values()))

    def by_readout(arm: str, soft: str | None = None) -> list[str]:
        found = {
            READOUTS[readout]: interval(cider[soft, "expected"], x) if soft else interval(x)
            for (name, readout), x in cider.items()
            if name == arm
        }
        texts = {k: figure_text(x._asdict(), sign="+" if soft else "") for k, x in found.items()}
        return [texts.get(column, "") for column in columns]

    seeds = {arm: len(x) for (arm, _), x in cider.items()}
    scores = [[arm, ARMS[arm], str(seeds[arm]), *by_readout(arm)] for arm in ARMS if arm in seeds]
    gaps = [[f"{a} − {b}", *by_readout(b, a)] for a, b in PAIRS if a in seeds and b in seeds]
    first = Table(["arm", "test CIDEr of", "seeds", *columns], scores)
    return f"{first.markdown()}\n{Table(['difference', *columns], gaps).markdown()}"


def _runs(results: Results) -> Table:
    cider, bleu, rows = results.scores("cider"), results.scores("bleu4"), []
    for arm, readout in sorted(cider, key=lambda key: list(ARMS).index(key[0])):
        tests = [run["test"] for run in results.runs if run["arm"] == arm]
        grounding = [x.get("grounding", {}) for x in tests if x["readout"] == readout]
        swaps = [x.get("references", {}).get("swap") for x in grounding]
        by_seed = ", ".join(map(figure_text, cider[arm, readout].mean(1)))
        swap = figure_text(fmean(swaps), 2) if swaps and None not in swaps else ""
        rows.append([arm, READOUTS[readout], by_seed, figure_text(bleu[arm, readout].mean()), swap])
    return Table(["arm", "read-out", "test CIDEr by seed", "BLEU-4", "swap test"], rows)


def _search() -> Table:
    rows = []
    for arm in paper_search.CANDIDATES:
        for trial, cider in paper_search.scored(arm):
            scores = [figure_text(cider[x]) if x in cider else "" for x in ("argmax", "expected")]
            chosen = "yes" if trial == paper_search.best(arm) else ""
            rows.append([arm, paper_search.described(trial), *scores, chosen])
    return Table(["arm", "trial", "one cell", "expected context", "chosen"], rows)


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


def published(mark: str) -> str:
    """Returns the table named `mark` as Markdown, from the committed results."""
    others = {"search": _search, "ladder": _ladder, "recipe": _recipe} | speed_tables.TABLES
    return others[mark]().markdown() if mark in others else of_study(Results())[mark]


def filled(page: str) -> str:
    """Returns the text of a page with all its tables made afresh."""
    return MARKED.sub(lambda mark: mark[1] + published(mark[2]) + mark[3], page)


def publish() -> None:
    for page in PAGES:
        files.write_text(page, filled(files.read_text(page)))

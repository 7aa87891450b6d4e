"""The tables of the COCO study: each arm's CIDEr, the differences, and each seed's scores."""

from statistics import fmean

from captioning.evaluation.statistics import interval
from captioning.viz.tables import Table, figure_text
from experiments.study_results import READOUTS, Results
from experiments.trials import RESULTS

COMMITTED = RESULTS / "soft_vs_hard"
ARMS = {
    "soft": "Our default, soft",
    "hard": "Our default, hard",
    "paper-soft": "The paper's decoder, soft, with a small penalty",
    "paper-hard": "The paper's decoder and estimator, with a small REINFORCE weight",
    "xu-hard": "The paper's decoder, with our estimator and annealing",
    "none": "No attention",
    "random": "A random cell",
}
PAIRS = [  # each is a soft arm, and the arm whose score is subtracted from it
    ("soft", "hard"),
    ("paper-soft", "paper-hard"),
    ("paper-soft", "xu-hard"),
    ("soft", "paper-soft"),
    ("soft", "none"),
    ("soft", "random"),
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

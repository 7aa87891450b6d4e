"""The tables of the Flickr8k study: our scores beside the paper's, and hard's lead over soft."""

from collections.abc import Sequence

from captioning.evaluation.statistics import interval
from captioning.viz.tables import Table, figure_text
from experiments import conditions, literature_scores
from experiments.flickr8k_search import OFFICIAL_SPLIT
from experiments.literature_scores import BLEU, UNPENALISED
from experiments.study_results import READOUTS, Results, by_arm
from experiments.trials import RESULTS

COMMITTED = RESULTS / "flickr8k"
# From Table 1 of Xu et al. 2015. Their hard model is decoded by the expected context.
PAPER = {
    "soft": dict(zip((*UNPENALISED, "meteor"), (67, 44.8, 29.9, 19.5, 18.93), strict=True)),
    "hard": dict(zip((*UNPENALISED, "meteor"), (67, 45.7, 31.4, 21.3, 20.30), strict=True)),
}
ARMS = {
    "paper-soft": "Small copy of the paper's, soft",
    "paper-hard": "Small copy of the paper's, hard",
    "soft": "Our default, soft",
    "hard": "Our default, hard",
}
PAIRS = {"Small copy of the paper's": ("paper-soft", "paper-hard"), "Our default": ("soft", "hard")}
TITLES = {
    **{name: f"BLEU-{n}" for n, name in enumerate(BLEU, 1)},
    **{name: f"BLEU-{n}, no penalty" for n, name in enumerate(UNPENALISED, 1)},
    "meteor": "METEOR",
    "cider": "CIDEr",
}
MAIN = (UNPENALISED[-1], BLEU[-1], "meteor", "cider")


def of_study(results: Results) -> dict[str, str]:
    scores = Scores(results)
    tables = {
        "flickr8k-headline": scores.table(MAIN, ("expected",)),
        "flickr8k-unpenalised": scores.table((*UNPENALISED, "meteor")),
        "flickr8k-penalised": scores.table((*BLEU, "cider")),
        "flickr8k-lead": scores.lead_of_hard(),
    }
    return {mark: table.markdown() for mark, table in tables.items()}


class Scores:
    """Every metric's (seeds, images) scores, for each arm and read-out of a study."""

    def __init__(self, results: Results) -> None:
        rows = literature_scores.read(results)
        names = [name for name in TITLES if rows and name in rows[0]]
        self.of = {name: by_arm(rows, name) for name in names} | {"cider": results.scores("cider")}
        self.keys = [key for arm in ARMS for key in self.of["cider"] if key[0] == arm]
        # The paper's figures can stand beside scores on its own test images, and no others.
        images = conditions.digest(row["image_id"] for row in results.captions)
        self.paper = PAPER if images == OFFICIAL_SPLIT["test"] else {}

    def table(self, metrics: Sequence[str], readouts: Sequence[str] = tuple(READOUTS)) -> Table:
        """Returns the paper's rows, if it has any of `metrics`, and then ours."""
        rows = [
            [f"Xu et al., {kind}", READOUTS["expected"], ""]
            + [f"{given[name]:g}" if name in given else "" for name in metrics]
            for kind, given in self.paper.items()
            if given.keys() & metrics
        ]
        for key in self.keys:
            if key[1] in readouts:
                names = [ARMS[key[0]], READOUTS[key[1]], str(len(self.of["cider"][key]))]
                rows.append(names + [self._figure(name, key) for name in metrics])
        return Table(["model", "read-out", "seeds", *(TITLES[name] for name in metrics)], rows)

    def lead_of_hard(self) -> Table:
        """Returns each hard model's scores minus those of its soft twin."""
        rows = []
        if self.paper:
            lead = {name: x - self.paper["soft"][name] for name, x in self.paper["hard"].items()}
            figures = [figure_text(lead[name], sign="+") if name in lead else "" for name in MAIN]
            rows.append(["Xu et al.", READOUTS["expected"], *figures])
        for title, (soft, hard) in PAIRS.items():
            twin = soft, "expected"
            for key in self.keys:
                if key[0] == hard and twin in self.keys:
                    figures = [self._figure(name, key, twin) for name in MAIN]
                    rows.append([title, READOUTS[key[1]], *figures])
        return Table(["hard − soft", "hard's read-out", *(TITLES[name] for name in MAIN)], rows)

    def _figure(
        self, metric: str, key: tuple[str, str], minus: tuple[str, str] | None = None
    ) -> str:
        if metric not in self.of:  # METEOR needs Java
            return ""
        scores = self.of[metric]
        found = interval(scores[key], scores[minus] if minus else None)
        return figure_text(found._asdict(), sign="+" if minus else "")

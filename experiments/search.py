"""Chooses the settings of a study's arms on validation data, with as many trials for each arm."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from captioning.config.options import PRESETS
from captioning.config.settings import flag
from captioning.viz.tables import Table, figure_text
from experiments import trials
from experiments.conditions import PublishedData
from experiments.trials import Row

AUTHORS_SOFT, AUTHORS_HARD = PRESETS["paper"]["soft"], PRESETS["paper"]["hard"]


@dataclass(frozen=True)
class Search:
    """Some trials for each arm. A trial is the settings in which it differs from the defaults."""

    name: str  # of the result file, NAME.jsonl
    data: PublishedData
    fixed: dict[str, Row]  # for each arm, the settings that all of its trials share
    varied: dict[str, list[Row]]  # for each arm, the settings that are tried on top of those
    size: Row = field(default_factory=dict)  # makes the trials smaller than the study's runs
    longer: Row | None = None  # the best trial is then tried again with these settings

    def candidates(self, arm: str) -> list[Row]:
        return [self.fixed[arm] | settings for settings in self.varied[arm]]

    def scored(self, arm: str, results: Path = trials.RESULTS) -> list[tuple[Row, Row]]:
        """Returns each trial of `arm` that has been run, with its row of the result file."""
        rows, first = trials.read(self.name, results), self.candidates(arm)
        every = first + ([trial | self.longer for trial in first] if self.longer else [])
        return [(x, row) for x in every for row in rows if row["settings"] == x | self.size]

    def best(self, arm: str, results: Path = trials.RESULTS) -> Row:
        """Returns the settings with the highest CIDEr, averaged over a hard model's read-outs."""
        return max(self.scored(arm, results), key=lambda pair: fmean(pair[1]["cider"].values()))[0]

    def run(self, arms: Collection[str], flags: trials.Flags) -> None:
        """Runs the trials of `arms` that the results lack."""
        first = [trial | self.size for arm in arms for trial in self.candidates(arm)]
        trials.run(self.name, first, flags, self.data)
        if self.longer:
            again = [self.best(arm, flags.results) | self.longer | self.size for arm in arms]
            trials.run(self.name, again, flags, self.data)

    def table(self) -> Table:
        """Returns the committed trials, with their CIDEr and which of them each arm takes."""
        rows = []
        for arm in self.varied:
            best = self.best(arm)
            for trial, row in self.scored(arm):
                cider = row["cider"]
                one_cell, expected = cider.get("argmax", cider.get("sample")), cider.get("expected")
                scores = ["" if x is None else figure_text(x) for x in (one_cell, expected)]
                swap = "" if row["swap"] is None else figure_text(row["swap"], 2)
                chosen = "yes" if trial == best else ""
                described = self._described(arm, trial)
                rows.append([arm, described, *scores, swap, str(row["best_epoch"]), chosen])
        names = [
            "arm",
            "trial",
            "one cell",
            "expected context",
            "swap test",
            "best epoch",
            "chosen",
        ]
        filled = [n for n in range(len(names)) if any(row[n] for row in rows)]
        return Table([names[n] for n in filled], [[row[n] for n in filled] for row in rows])

    def _described(self, arm: str, trial: Row) -> str:
        """Returns a trial's flags, without those that all of the arm's trials share."""
        rest = {k: x for k, x in trial.items() if k not in ("patience", *self.fixed[arm])}
        words = []
        for constants in (AUTHORS_SOFT, AUTHORS_HARD):
            if constants.items() <= rest.items():
                rest = {k: x for k, x in rest.items() if k not in constants}
                words.append("the authors' constants")
        words += [f"{flag(name)} {value}" for name, value in rest.items()]
        return " ".join(words) or "the defaults"

"""Which settings suit the paper's models on our small training set?

Each model has the paper's decoder and loss, with our default encoder and layer sizes. It is tried
with three settings, and the best of them is then tried again with more epochs.
"""

import sys
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

import tyro

from captioning.cli import guarded
from captioning.config.options import PRESETS
from captioning.config.settings import flag
from experiments import trials
from experiments.trials import Row

PAPER = {"decoder": "xu", "project_word": False, "label_smoothing": 0.0}
SIZE = {"train_images": 2000}
LONGER = {"epochs": 14, "patience": 14}
AUTHORS_SOFT, AUTHORS_HARD = PRESETS["paper"]["soft"], PRESETS["paper"]["hard"]
OURS_HARD = {"estimator": "paper", "anneal": 0.0}

CANDIDATES: dict[str, list[Row]] = {
    "paper-soft": [AUTHORS_SOFT, {"doubly_stochastic": 0.03}, {"doubly_stochastic": 0.003}],
    "paper-hard": [AUTHORS_HARD, OURS_HARD, OURS_HARD | {"reinforce_weight": 0.02}],
    "xu-hard": [
        {"estimator": "leave-one-out"},
        {"estimator": "leave-one-out", "discount": 0.0},
        {"estimator": "soft-baseline"},
    ],
}


def candidates(arm: str) -> list[Row]:
    """Returns the whole settings of each trial of `arm`."""
    attention = "soft" if arm == "paper-soft" else "hard"
    return [{"attention": attention} | PAPER | settings for settings in CANDIDATES[arm]]


def scored(arm: str, results: Path = trials.RESULTS) -> list[tuple[Row, dict[str, float]]]:
    """Returns each trial of `arm` that has been run, with its CIDEr under each read-out."""
    rows = trials.read("paper_search", results)
    every = [x | length for length in ({}, LONGER) for x in candidates(arm)]
    return [(x, row["cider"]) for x in every for row in rows if row["settings"] == x | SIZE]


def best(arm: str, results: Path = trials.RESULTS) -> Row:
    """Returns the settings with the highest CIDEr, averaged over a hard model's two read-outs."""
    return max(scored(arm, results), key=lambda pair: fmean(pair[1].values()))[0]


def described(trial: Row) -> str:
    """Returns a trial's flags for a table, without those that all trials share."""
    rest, words = {k: x for k, x in trial.items() if k not in ("attention", "patience", *PAPER)}, []
    for constants in (AUTHORS_SOFT, AUTHORS_HARD):
        if constants.items() <= rest.items():
            rest = {k: x for k, x in rest.items() if k not in constants}
            words.append("the authors' constants")
    return " ".join([*words, *(f"{flag(name)} {value}" for name, value in rest.items())])


def search(arms: Collection[str], flags: trials.Flags) -> None:
    """Runs the trials of `arms` that the results lack."""
    trials.run("paper_search", [x | SIZE for arm in arms for x in candidates(arm)], flags)
    trials.run("paper_search", [best(arm, flags.results) | LONGER | SIZE for arm in arms], flags)


def main() -> None:
    search(CANDIDATES, tyro.cli(trials.Flags, description=__doc__))


if __name__ == "__main__":
    sys.exit(guarded(main))

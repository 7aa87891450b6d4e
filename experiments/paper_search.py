"""Which settings suit the paper's models at our size? Each gets the same number of trials.

They have the paper's decoder and loss, on the default encoder, at the default widths.
"""

import sys
from statistics import fmean

import tyro

from captioning.cli import guarded
from captioning.config.options import PRESETS
from captioning.config.settings import flag
from experiments import trials
from experiments.trials import Row

PAPER = {"decoder": "xu", "project_word": False, "label_smoothing": 0.0}
LONGER = {"epochs": 18, "patience": 18}
AUTHORS_SOFT, AUTHORS_HARD = PRESETS["paper"]["soft"], PRESETS["paper"]["hard"]
OURS_HARD = {"estimator": "paper", "anneal": 0.0}

CANDIDATES: dict[str, list[Row]] = {
    "paper-soft": [
        AUTHORS_SOFT,
        AUTHORS_SOFT | LONGER,
        {"doubly_stochastic": 0.03},
        {"doubly_stochastic": 0.003},
        {"doubly_stochastic": 0.003} | LONGER,
    ],
    "paper-hard": [
        AUTHORS_HARD,
        AUTHORS_HARD | LONGER,
        OURS_HARD,
        OURS_HARD | LONGER,
        OURS_HARD | {"reinforce_weight": 0.02},
    ],
    "paper-decoder-hard": [
        {"estimator": "leave-one-out"},
        {"estimator": "leave-one-out"} | LONGER,
        {"estimator": "leave-one-out", "samples": 4},
        {"estimator": "leave-one-out", "discount": 0.0},
        {"estimator": "soft-baseline"},
    ],
}


def candidates(arm: str) -> list[Row]:
    attention = "soft" if arm == "paper-soft" else "hard"
    return [{"attention": attention} | PAPER | settings for settings in CANDIDATES[arm]]


def scored(arm: str) -> list[Row]:
    rows = trials.read("paper_search")
    return [row for trial in candidates(arm) for row in rows if row["settings"] == trial]


def best(arm: str) -> Row:
    """The settings with the highest CIDEr. A hard model's is the mean of its two read-outs'."""
    return max(scored(arm), key=lambda row: fmean(row["cider"].values()))["settings"]


def described(trial: Row) -> str:
    """Its flags, without those that all trials have."""
    rest, words = {k: x for k, x in trial.items() if k not in ("attention", "patience", *PAPER)}, []
    for constants in (AUTHORS_SOFT, AUTHORS_HARD):
        if constants.items() <= rest.items():
            rest = {k: x for k, x in rest.items() if k not in constants}
            words.append("the authors' constants")
    return " ".join([*words, *(f"{flag(name)} {value}" for name, value in rest.items())])


def main() -> None:
    every = [trial for arm in CANDIDATES for trial in candidates(arm)]
    trials.run("paper_search", every, tyro.cli(trials.Flags, description=__doc__))


if __name__ == "__main__":
    sys.exit(guarded(main))

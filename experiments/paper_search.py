"""Which settings suit the arms of the COCO study that are not our defaults?

Three arms have the paper's decoder and loss, with our default encoder, widths and optimiser. The
other two are the controls. Each is tried with three settings on 2,000 images, and the best of
them is then tried again with more epochs.
"""

import sys

import tyro

from captioning.cli import guarded
from experiments import trials
from experiments.conditions import COCO_WIDE
from experiments.search import AUTHORS_HARD, AUTHORS_SOFT, Search
from experiments.trials import Row

XU = {"decoder": "xu", "project_word": False, "label_smoothing": 0.0}
OURS_HARD = {"estimator": "paper", "anneal": 0.0}
# A control might be overfitted or undertrained, so it is tried with more dropout and with less.
DROPOUTS: list[Row] = [
    {},
    {"dropout": 0.5, "cell_dropout": 0.7},
    {"dropout": 0.1, "cell_dropout": 0.1},
]

SEARCH = Search(
    "paper_search",
    COCO_WIDE,
    fixed={
        "paper-soft": {"attention": "soft"} | XU,
        "paper-hard": {"attention": "hard"} | XU,
        "xu-hard": {"attention": "hard"} | XU,
        "none": {"attention": "none"},
        "random": {"attention": "random"},
    },
    varied={
        "paper-soft": [AUTHORS_SOFT, {"doubly_stochastic": 0.03}, {"doubly_stochastic": 0.003}],
        "paper-hard": [AUTHORS_HARD, OURS_HARD, OURS_HARD | {"reinforce_weight": 0.02}],
        "xu-hard": [
            {"estimator": "leave-one-out"},
            {"estimator": "leave-one-out", "discount": 0.0},
            {"estimator": "soft-baseline"},
        ],
        "none": DROPOUTS,
        "random": DROPOUTS,
    },
    size={"train_images": 2000},
    longer={"epochs": 14, "patience": 14},
)


def main() -> None:
    SEARCH.run(SEARCH.varied, tyro.cli(trials.Flags, description=__doc__))


if __name__ == "__main__":
    sys.exit(guarded(main))

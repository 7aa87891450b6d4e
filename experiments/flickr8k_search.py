"""Flickr8k's official split, and the trials that choose the settings of the paper's arms."""

from experiments.conditions import PublishedData
from experiments.search import AUTHORS_HARD, AUTHORS_SOFT, Search
from experiments.trials import Row

OFFICIAL_SPLIT = {
    "train": "36510bd90ccee351",
    "val": "51c9cff8a4e3cd84",
    "test": "dcb37c9f44f9c087",
}
FLICKR8K = PublishedData("Flickr8k", lambda: OFFICIAL_SPLIT)

# The paper's preset, made small enough to train on one CPU core in minutes. As in the paper, the
# learning rate is constant, and a run goes on until its validation score stops rising.
PAPER: Row = {
    "preset": "paper",
    "encoder": "vgg16.tv_in1k",
    "hidden_size": 256,
    "embedding_size": 256,
    "attention_size": 128,
    "min_count": 4,
    "max_words": 20,
    "batch_size": 32,
    "captions_per_image": 5,
    "optimizer": "rmsprop",  # the paper's choice for Flickr8k
    "lr": 2e-3,
    "patience": 3,
    "beam": 5,  # this and the next are as in the authors' generate_caps.py
    "length_penalty": 0.0,
}


def _and_smaller(constants: Row, *names: str) -> list[Row]:
    """Returns the authors' constants, and then the named weights at a thirtieth of theirs.

    That is about where the search on COCO found them to do best.
    """
    return [constants, {name: round(constants[name] / 30, 4) for name in names}]


SEARCH = Search(
    "flickr8k_search",
    FLICKR8K,
    fixed={f"paper-{kind}": {"attention": kind} | PAPER for kind in ("soft", "hard")},
    varied={
        "paper-soft": _and_smaller(AUTHORS_SOFT, "doubly_stochastic"),
        "paper-hard": _and_smaller(AUTHORS_HARD, "reinforce_weight", "entropy_weight"),
    },
)

"""What do the defaults score on little data, with soft attention and with hard?"""

import sys

import tyro

from captioning.cli import guarded
from experiments import trials

SIZES, KINDS, SEEDS = (2000, 500), ("soft", "hard"), 1
RUNS = [
    {"attention": attention, "train_images": size, "seed": seed}
    for seed in range(SEEDS)
    for size in SIZES
    for attention in KINDS
]


def main() -> None:
    trials.run("recipe", RUNS, tyro.cli(trials.Flags, description=__doc__))


if __name__ == "__main__":
    sys.exit(guarded(main))

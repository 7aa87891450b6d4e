"""Does hard attention beat soft? Trains the runs that the results lack, and writes the tables.

It can be stopped at any moment, and continues from there when it is started again.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from captioning.cli import guarded
from experiments import coco_tables, paper_search, study, tables
from experiments.study import Arm, Study

STUDY = Study(
    arms={
        "soft": Arm(5),
        "hard": Arm(5, ("expected", "marginal")),
        "paper-soft": Arm(3),
        "paper-hard": Arm(3, ("expected",)),
        "xu-hard": Arm(3, ("expected",)),
        "none": Arm(3),
        "random": Arm(3),
    },
    search=paper_search.SEARCH,
    committed=coco_tables.COMMITTED,
    runs=Path("runs/study"),
    tables=lambda results, data: coco_tables.of_study(results),
)


@dataclass(frozen=True)
class Flags(study.Flags):
    data: str = "coco-wide"
    """coco-wide, or a local copy of it. Other data needs --out."""


def main() -> None:
    STUDY.main(tyro.cli(Flags, description=__doc__), tables.publish)


if __name__ == "__main__":
    sys.exit(guarded(main))

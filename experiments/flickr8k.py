"""Do the paper's Flickr8k scores reproduce, and does hard attention beat soft there?

It trains the runs that the results lack, and writes the tables. It can be stopped at any moment,
and continues from there when it is started again.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from captioning import CaptioningError
from captioning.cli import guarded
from experiments import flickr8k_search, flickr8k_tables, literature_scores, study, tables
from experiments.study import Arm, Study
from experiments.study_results import Results


def scored_tables(results: Results, data: str) -> dict[str, str]:
    literature_scores.update(results, data)
    return flickr8k_tables.of_study(results)


STUDY = Study(
    arms={
        "soft": Arm(3),
        "hard": Arm(3, ("expected", "marginal")),
        "paper-soft": Arm(3),
        "paper-hard": Arm(3, ("expected",)),
    },
    search=flickr8k_search.SEARCH,
    committed=flickr8k_tables.COMMITTED,
    runs=Path("runs/flickr8k"),
    tables=scored_tables,
)


@dataclass(frozen=True)
class Flags(study.Flags):
    data: str = ""
    """The folder of Flickr8k: its photographs, Flickr8k.token.txt and the three lists of splits."""


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    if not (flags.data or flags.tables_only):
        raise CaptioningError(
            "Flickr8k is not downloaded for you. Give its folder as --data, with the photographs, "
            "Flickr8k.token.txt and the three lists of splits."
        )
    STUDY.main(flags, tables.publish)


if __name__ == "__main__":
    sys.exit(guarded(main))

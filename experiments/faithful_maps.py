"""Do the words of the COCO study's default models depend on the places that their maps show?

The study commits no weights, so its first seed of `soft` and of `hard` is trained here, unless the
run folder is already there. Then `captioning faithfulness` tests each on the validation images.
"""

import sys
from pathlib import Path

import tyro

import captioning
from captioning.cli import guarded
from captioning.runs.folder import Run
from captioning.system import files
from captioning.system.console import log
from experiments.conditions import COCO_WIDE
from experiments.faithfulness_tables import FILE, table
from experiments.published import result_file
from experiments.soft_vs_hard import STUDY, Flags
from experiments.trials import RESULTS, Row

ARMS, LIMIT = ("soft", "hard"), 100


def measure(config: captioning.Config, limit: int) -> Row:
    """Trains the model if need be, and returns its tests with what identifies the run."""
    run = Run(Path(captioning.train(config)["run"]))
    found = captioning.faithfulness(run.folder, "val", limit=limit, integrated_every=0)
    identity = {name: run.provenance()[name] for name in ("commit", "data")}
    return identity | {name: found[name] for name in ("images", "readout", "kinds")}


def main(
    data: str = "coco-wide",
    limit: int = LIMIT,
    runs: Path = STUDY.runs,
    out: Path | None = None,
) -> None:
    """Tests the attention maps of the study's default soft and hard models.

    Args:
        data: coco-wide, or a local copy of it. Other data needs --out.
        limit: Test this many validation images.
        runs: The folder of the study's runs.
        out: The JSON file to write. By default it is the committed result, or with another
            --limit, runs/faithfulness.json.
    """
    out = result_file(FILE, out, limit == LIMIT)
    if out.resolve().is_relative_to(RESULTS.resolve()):
        COCO_WIDE.require(data, "Give --out a file of your own.")
    jobs = STUDY.plan(Flags(data, ARMS, seeds=1), runs)
    files.write_json(out, {job.arm: measure(job.config, limit) for job in jobs})
    print(table(out).markdown())
    log.info("Saved to %s.", out)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

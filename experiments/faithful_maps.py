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
from captioning.viz.tables import Table, figure_text
from experiments.conditions import COCO_WIDE
from experiments.published import result_file
from experiments.trials import RESULTS, Row

FILE, LIMIT = "faithfulness.json", 100
ROWS = {  # what the table shows, as (test, variant) of the object words
    "Greying the tenth of the pixels that the map ranks first": ("deletion", "attention"),
    "Greying the tenth that the gradient ranks first": ("deletion", "gradient"),
    "Greying a random tenth": ("deletion", "random"),
    "Reading a shuffled map": ("replaced_map", "shuffled"),
    "Taking the cells from another photograph": ("swapped", "cells"),
    "Taking the first state from another photograph": ("swapped", "first_state"),
    "Greying all but the top cell's box, with the map held (either way)": ("box", "outside"),
}


def measure(config: captioning.Config, limit: int) -> Row:
    """Trains the model if need be, and returns its tests with what identifies the run."""
    run = Run(Path(captioning.train(config)["run"]))
    # Integrated gradients are slow and not in the table, so only the first image has them. One
    # image is too few for the agreement with them to be kept.
    found = captioning.faithfulness(run.folder, "val", limit=limit, integrated_every=limit)
    for tests in found["kinds"].values():
        del tests["agreement"]
    identity = {name: run.provenance()[name] for name in ("commit", "data")}
    return identity | {name: found[name] for name in ("images", "readout", "kinds")}


def table(file: Path = RESULTS / FILE) -> Table:
    objects = {arm: found["kinds"]["object"] for arm, found in files.read_json(file).items()}
    rows = [
        [title, *(figure_text(tests[test][variant], 2) for tests in objects.values())]
        for title, (test, variant) in ROWS.items()
    ]
    rows.append(["Object words tested", *(figure_text(x["words"]) for x in objects.values())])
    return Table(["nats that an object word loses by", *objects], rows)


def main(
    data: str = "coco-wide",
    limit: int = LIMIT,
    runs: Path = Path("runs/study"),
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
    configs = {
        arm: captioning.Config(arm, data=data, out=runs / f"{arm}-0") for arm in ("soft", "hard")
    }
    files.write_json(out, {arm: measure(config, limit) for arm, config in configs.items()})
    print(table(out).markdown())
    log.info("Saved to %s.", out)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

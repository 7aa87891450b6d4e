"""The tables on demo-best's card, from the scores that `tools.demo` saved beside the model."""

from captioning.runs.models import DEMO_FOLDER
from captioning.system import files
from captioning.viz.tables import Table, figure_text
from experiments.study_results import READOUTS

SCORES = DEMO_FOLDER / "demo-best.json"
TEST_COLUMNS = {
    "images": "test images",
    "cider": "CIDEr",
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "chair_i": "invented objects, %",
    "chair_s": "captions with one, %",
}


def on_test() -> Table:
    scores = files.read_json(SCORES)["test"]
    row = [READOUTS[scores["readout"]], *(figure_text(scores.get(key)) for key in TEST_COLUMNS)]
    return Table(["demo-best's read-out", *TEST_COLUMNS.values()], [row])


def on_validation() -> Table:
    by_stage: dict[tuple[str, str], dict[str, str]] = {}
    for scores in files.read_json(SCORES)["validation"]:
        own = by_stage.setdefault((scores["stage"], str(scores["epoch"])), {})
        own[READOUTS[scores["readout"]]] = figure_text(scores["cider"])
    readouts = list(next(iter(by_stage.values())))
    rows = [[*stage, *(own[name] for name in readouts)] for stage, own in by_stage.items()]
    return Table(["validation CIDEr after the stage", "epoch kept", *readouts], rows)

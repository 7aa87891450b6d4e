"""The table in docs/faithfulness.md, from the result of `experiments.faithful_maps`."""

from pathlib import Path

from captioning.system import files
from captioning.viz.tables import Table, figure_text
from experiments.trials import RESULTS

FILE = "faithfulness.json"
ROWS = {  # what the table shows, as (test, variant)
    "Greying the tenth of the pixels that the map ranks first": ("deletion", "attention"),
    "Greying the tenth that the gradient ranks first": ("deletion", "gradient"),
    "Greying a random tenth": ("deletion", "random"),
    "Reading a shuffled map": ("replaced_map", "shuffled"),
    "Taking the cells from another photograph": ("swapped", "cells"),
    "Taking the first state from another photograph": ("swapped", "first_state"),
    "Greying all but the top cell's box, with the map held (either way)": ("box", "outside"),
}


def table(file: Path = RESULTS / FILE) -> Table:
    """Shows the object words, or the other words if a model's captions named no known object."""
    arms = {arm: found["kinds"] for arm, found in files.read_json(file).items()}
    kind = "object" if all("object" in kinds for kinds in arms.values()) else "other"
    columns = [kinds[kind] for kinds in arms.values()]
    rows = [
        [title, *(figure_text(tests[test][variant], 2) for tests in columns)]
        for title, (test, variant) in ROWS.items()
    ]
    rows.append([f"{kind.title()} words tested", *(figure_text(x["words"]) for x in columns)])
    a_word = "an object word" if kind == "object" else "a word"
    return Table([f"nats that {a_word} loses by", *arms], rows)

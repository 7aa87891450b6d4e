"""The report's headline: which arm is best, and which others cannot be told from it."""

from collections.abc import Sequence

from captioning.comparison.findings import Row, Study, listed
from captioning.comparison.study import ROWS
from captioning.viz.tables import figure_text

ONE_SEED = " Another seed could reverse this."


def verdict(study: Study) -> str:
    """Returns a few sentences on the arms' CIDEr, at the training size that most arms share."""
    cider = "validation CIDEr" if study.get("split") == "val" else "CIDEr"
    if not study["differences"]:
        row, *others = study[ROWS]
        score = figure_text(row["scores"]["cider"])
        text = f"{study['labels'][row['arm']]} has a {cider} of {score}."
        text += " No two arms share a training size, so none are compared." if others else ""
        return text + (" Another seed could change this." if len(row["seeds"]) == 1 else "")
    return _of_two(study, cider) if len(study["labels"]) == 2 else _of_several(study, cider)


def _of_two(study: Study, cider: str) -> str:
    pair = study["differences"][0]
    first, second = (study["labels"][pair[side]] for side in ("first", "second"))
    ahead, behind = (first, second) if pair["mean"] >= 0 else (second, first)
    finding = f"there is no clear difference between {first} and {second}: {ahead} is ahead"
    if pair["clear"]:
        finding = f"{ahead} beats {behind}"
    size, seeds = pair["train_images"], pair["seeds"]
    text = f"With {size:,} training images, {finding} by {_gap(pair)} {cider} ({_seeds(seeds)})."
    return text + (ONE_SEED if 1 in seeds else "")


def _of_several(study: Study, cider: str) -> str:
    labels, leads = study["labels"], study["leads"]
    best, size = leads[0]["first"], leads[0]["train_images"]
    row = next(row for row in study[ROWS] if (row["arm"], row["train_images"]) == (best, size))
    seeds = [len(row["seeds"]), *(lead["seeds"][1] for lead in leads)]
    score = figure_text(row["scores"]["cider"] | {"sd": None})
    text = (
        f"With {size:,} training images, {labels[best]} has the best {cider}: {score} "
        f"({_seeds(seeds)})."
    )
    close = [f"{labels[x['second']]} ({_gap(x)} behind)" for x in leads if not x["clear"]]
    beaten = [f"{labels[x['second']]} by {_gap(x)}" for x in leads if x["clear"]]
    compared = {best, *(lead["second"] for lead in leads)}
    left_out = [label for arm, label in labels.items() if arm not in compared]
    if close:
        text += f" It cannot be told from {_series(close, 'or')}."
    if beaten:
        text += f" It beats {_series(beaten, 'and')}."
    if 1 in seeds:
        text += ONE_SEED
    if left_out:
        text += f" There is no run of {_series(left_out, 'or')} at that size."
    return text


def _gap(pair: Row) -> str:
    return f"{abs(pair['mean']):.1f} ± {pair['margin']:.1f}"


def _seeds(counts: Sequence[int]) -> str:
    return f"{listed(counts, ' and ')} seeds" if max(counts) > 1 else "one seed"


def _series(parts: Sequence[str], conjunction: str) -> str:
    *most, last = parts
    return f"{', '.join(most)} {conjunction} {last}" if most else last

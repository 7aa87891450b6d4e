"""`captioning evaluate`, `faithfulness` and `score`, and how their results are printed."""

import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tyro.conf import Positional, Suppress

from captioning.cli.flags import ModelFlags, parse
from captioning.config.settings import Source, Tokenizer
from captioning.evaluation.metrics import METRICS
from captioning.system.console import say
from captioning.viz.tables import Table, figure_text


@dataclass(frozen=True, kw_only=True)
class SplitFlags(Source, ModelFlags):
    data: str = ""
    """The data to test the model on. Default: the data set that it was trained with."""
    split: Literal["val", "test", "all"] = "test"
    """The split to use. all takes every image of the data."""
    out: str | None = None
    """The folder for the results. Default: eval/ beside the model."""


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(SplitFlags):
    """Caption a split with a trained model, score the captions, and save them."""

    arrays: str | None = None
    """Save every caption's words and maps in this .npz file."""
    per_image: str | None = None
    """Save each image's caption and scores in this .csv file."""
    phrases: str | None = None
    """Score the attention against the phrases in this folder, in Flickr30k Entities' format."""
    meteor: bool = True
    """Compute METEOR too, if Java and the [meteor] extra are installed. It takes 20 seconds."""


def run_evaluate(arguments: Sequence[str]) -> None:
    flags = parse(EvaluateFlags, "evaluate", arguments)
    from captioning.evaluation.splits import evaluate

    scores = evaluate(**{name: value for name, value in vars(flags).items() if name != "json"})
    if os.environ.get("RANK", "0") == "0":
        say(json.dumps(scores) if flags.json else evaluation(scores))


@dataclass(frozen=True, kw_only=True)
class FaithfulnessFlags(SplitFlags):
    """Test whether a model's words depend on the places that its attention maps show."""

    limit: int | None = None
    """How many images to test. Default: 300 on a GPU; on a CPU, a minute or two's worth."""
    integrated_every: int = 32
    """Compute integrated gradients, which are slow, for one image in this many. 0 skips them."""


def run_faithfulness(arguments: Sequence[str]) -> None:
    flags = parse(FaithfulnessFlags, "faithfulness", arguments)
    from captioning.evaluation.faithfulness import faithfulness

    found = faithfulness(**{name: value for name, value in vars(flags).items() if name != "json"})
    say(json.dumps(found) if flags.json else faithfulness_table(found))


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(Source):
    """Score any model's captions. Flags such as --caption-column apply to the references."""

    results: Positional[str]
    """The captions to score: COCO's list of {"image_id": ..., "caption": ...}, or a table."""
    references: str
    """An annotation file or folder, in any format that training reads."""
    results_column: str | None = None
    """The column of the model's captions: its name, its number from 1, or a path."""
    data: Suppress[str] = ""
    more_data: Suppress[tuple[str, ...]] = ()
    val_images: Suppress[int | None] = None
    test_images: Suppress[int | None] = None
    keep_copies: Suppress[bool] = False
    images: Suppress[str | None] = None
    split_column: Suppress[str | None] = "none"
    tokenizer: Tokenizer | None = None
    """For Chinese and similar scripts: characters or segmented. spaces splits only at spaces."""
    per_image: str | None = None
    """Save each image's caption and scores in this .csv file."""
    meteor: bool = True
    """Compute METEOR too, if Java and the [meteor] extra are installed. It takes 20 seconds."""
    json: bool = False
    """Print only JSON."""


def run_score(arguments: Sequence[str]) -> None:
    flags = parse(ScoreFlags, "score", arguments)
    from captioning.evaluation.scoring import score

    scores = score(**{k: v for k, v in vars(flags).items() if k not in ("data", "json")})
    text = f"{scores['images']:,} images\n  {score_line(scores)}"
    say(json.dumps(scores) if flags.json else text)


def score_line(scores: Mapping[str, Any]) -> str:
    """BLEU, CIDEr and the other caption scores, on one line."""
    return "  ".join(
        f"{label} {scores[key]:.1f}" for key, label in METRICS.items() if key in scores
    )


# Each line is printed where the scores have its key.
LINES = {
    "distinct": "Distinct captions: {distinct:.0f}%",
    "cells_read": "Cells read: {cells_read:.1f} a caption; {one_cell:.0f}% never leave one",
    "chair_i": "Invented objects (CHAIR): {chair_i:.1f}% of mentions, {chair_s:.1f}% of captions",
    "mass": "On {words:,} object words of {whose}: mass in box {mass:.2f} (uniform {uniform:.2f}), "
    "peak in box {peak:.2f} (centre cell {centre:.2f})",
    "swap": "On {pairs:,} pairs of objects in {whose}: swap test {swap:.2f} (chance 0.50)",
    "objects_right": "Every object right in {objects_right:.1f}% of captions",
}
WHOSE = {"generated": "its own captions", "references": "the references"}
PHRASES = {
    "correctness": "best word",
    "mean": "mean word",
    "uniform": "uniform",
    "centre": "centre prior",
}


def evaluation(scores: Mapping[str, Any]) -> str:
    """The result of `evaluate` as text for the terminal."""
    lines = [score_line(scores) or "No scores: every image lacks references or was trained on."]
    learnt = scores.get("learnt_left_out")
    if learnt:
        lines.append(f"Left out of the scores, as the model has learnt them: {learnt:,} images")
    if scores.get("cut_off"):
        lines.append(f"Cut off at the model's length limit: {scores['cut_off']:,} captions")
    grounding = [x | {"whose": WHOSE[kind]} for kind, x in scores.get("grounding", {}).items()]
    for key, line in LINES.items():
        lines += [line.format_map(x) for x in (scores, *grounding) if x.get(key) is not None]
    for count, part in scores.get("by_objects", {}).items():
        line = "{images} images: CIDEr {cider:.1f}, every object right {objects_right:.1f}%"
        peak = part["grounding"]["generated"]["peak"]
        if peak is not None:
            line += f", peak in box {peak:.2f}"
        lines.append(f"  {count} objects, {line.format_map(part)}")
    phrases = scores.get("phrase_grounding")
    if phrases:
        lines.append(f"Attention in the boxes of human phrases, on {phrases['images']:,} images")
        rows = [
            [f"  {kind}", f"{part['phrases']:,}", *(f"{part[key]:.2f}" for key in PHRASES)]
            for kind, part in {"all": phrases, **phrases["by_kind"]}.items()
        ]
        lines += Table(["", "phrases", *PHRASES.values()], rows).text().splitlines()
    heading = "{split} split, {images:,} images, beam {beam}, {readout} read-out"
    return "\n  ".join([heading.format_map(scores), *lines])


FAITHFULNESS_ROWS = {
    "deletion": "Nats lost when a tenth of the pixels is grey, chosen by",
    "insertion": "Nats lost when all but a tenth is grey, chosen by",
    "replaced_map": "Nats lost when the word's map is replaced",
    "swapped": "Nats lost when another photograph gives",
    "sources": "The word's probability, by where it comes from",
    "box": "The top cell's box: nats moved by greying all outside it, and its area",
    "agreement": "Rank correlation of attention with",
}


def faithfulness_table(found: Mapping[str, Any]) -> str:
    """The result of `faithfulness` as a table, followed by its conclusions."""
    kinds = found["kinds"]
    lines = [
        "{split} split, {images:,} images, {readout} read-out; 95% intervals".format_map(found),
        " " * 26 + "".join(f"{x['words']:,} {kind} words".rjust(20) for kind, x in kinds.items()),
    ]
    for test, title in FAITHFULNESS_ROWS.items():
        lines.append(f"  {title}")
        for variant in dict.fromkeys(name for tests in kinds.values() for name in tests[test]):
            own = (tests[test].get(variant) for tests in kinds.values())
            fields = "".join(figure_text(figure, 2).rjust(20) for figure in own)
            lines.append(f"    {variant.replace('_', ' '):<22}{fields}")
    return "\n".join([*lines, "", *(textwrap.fill(text, 80) for text in found["conclusions"])])

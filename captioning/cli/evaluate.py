"""`captioning evaluate` and `captioning score`, and how scores are printed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tyro.conf import Positional, Suppress

from captioning.cli.flags import ModelFlags, parse
from captioning.config.options import Source, Tokenizer
from captioning.evaluation.metrics import METRICS
from captioning.system.console import say


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(Source, ModelFlags):
    """Score a trained model by free-running decoding, and save its predictions."""

    data: str = ""
    """Other data to score the model on; else the data that it was trained on."""
    split: Literal["val", "test", "all"] = "test"
    """all takes every image of the data."""
    out: str | None = None
    """The folder for the predictions; else eval/ beside the model."""


def run_evaluate(arguments: Sequence[str]) -> None:
    flags = parse(EvaluateFlags, "evaluate", arguments)
    from captioning.evaluation.splits import evaluate

    settings = {name: value for name, value in vars(flags).items() if name != "json"}
    scores = evaluate(**settings)
    if os.environ.get("RANK", "0") == "0":
        say(json.dumps(scores) if flags.json else evaluation(scores))


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(Source):
    """Score any model's captions. The flags on tables are for the references."""

    results: Positional[str]
    """A list of {"image_id": ..., "caption": ...} as COCO's evaluation takes, or the like."""
    references: str
    """An annotation file or folder, in any format that training reads."""
    data: Suppress[str] = ""
    more_data: Suppress[tuple[str, ...]] = ()
    val_images: Suppress[int | None] = None
    test_images: Suppress[int | None] = None
    images: Suppress[str | None] = None
    tokenizer: Tokenizer | None = None
    """For Chinese and the like: a word is each character, or what lies between spaces."""
    json: bool = False
    """Print JSON alone."""


def run_score(arguments: Sequence[str]) -> None:
    flags = parse(ScoreFlags, "score", arguments)
    from captioning.evaluation.scoring import score

    scores = score(**{k: v for k, v in vars(flags).items() if k not in ("data", "json")})
    say(
        json.dumps(scores) if flags.json else f"{scores['images']:,} images\n  {score_line(scores)}"
    )


def score_line(scores: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{label} {scores[key]:.1f}" for key, label in METRICS.items() if key in scores
    )


def evaluation(scores: Mapping[str, Any]) -> str:
    lines = [
        "{split} split, {images:,} images, beam {beam}, {readout} read-out".format_map(scores),
        "  " + (score_line(scores) or "No scores: these images have no references."),
        f"  Distinct captions: {scores['distinct']:.0f}%",
    ]
    if "cells_read" in scores:
        moved = "{cells_read:.1f} a caption; {one_cell:.0f}% of captions never leave one"
        lines.append(f"  Cells read: {moved.format_map(scores)}")
    if "chair_i" in scores:
        chair = "{chair_i:.1f}% of mentions, in {chair_s:.1f}% of captions".format_map(scores)
        lines += [f"  Invented objects (CHAIR): {chair}", *_grounding(scores["grounding"])]
    if "objects_right" in scores:
        lines.append(f"  Every object right in {scores['objects_right']:.1f}% of captions")
    for count, part in scores.get("by_objects", {}).items():
        line = "{images} images: CIDEr {cider:.1f}, every object right {objects_right:.1f}%"
        if (peak := part["grounding"]["generated"]["peak"]) is not None:
            line += f", peak in box {peak:.2f}"
        lines.append(f"    {count} objects, {line.format_map(part)}")
    return "\n".join(lines)


def stages(summary: Mapping[str, Any]) -> str:
    """Whether fine-tuning helped, and which stage was kept. Each line starts with a line break."""
    text = ""
    if start := summary.get("start"):
        gain = start["gain"]
        finding = "it helped" if gain["mean"] > 0 else "it did harm"
        text += f"\nThe starting model, on the same images\n  {score_line(start['test'])}"
        text += "\n  Fine-tuning: {mean:+.1f} ± {margin:.1f} CIDEr, so ".format_map(gain)
        text += finding if gain["clear"] else "there is no telling"
    if summary.get("stage") == "reward":
        text += (
            "\nKept the self-critical stage: validation CIDEr {val_cider:.1f}, from "
            "{likelihood_val_cider:.1f}".format_map(summary)
        )
    elif "stage" in summary:
        text += "\nKept the likelihood's stage: the self-critical one did not beat it on validation"
    return text


def _grounding(kinds: Mapping[str, Any]) -> list[str]:
    titles = {"generated": "its own captions", "references": "the references"}
    lines = []
    for kind, found in kinds.items():
        if found["words"]:
            lines.append(
                "  On {words:,} object words of {title}: mass in box {mass:.2f} (uniform "
                "{uniform:.2f}), peak in box {peak:.2f} (centre cell {centre:.2f})".format(
                    title=titles[kind], **found
                )
            )
        if found.get("pairs"):
            lines.append(
                "  On {pairs:,} pairs of objects in {title}: swap test {swap:.2f} "
                "(chance 0.50)".format(title=titles[kind], **found)
            )
    return lines

"""Scores as text."""

from collections.abc import Mapping
from typing import Any

from captioning.evaluation.metrics import METRICS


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

"""`captioning figure`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tyro.conf import DisallowNone, Positional

from captioning.cli.flags import Opening, parse
from captioning.system import files, outputs
from captioning.system.console import say, waiting
from captioning.system.errors import CaptioningError


@dataclass(frozen=True, kw_only=True)
class FigureFlags(Opening):
    """Draw attention for a paper or a slide, with a row for each model."""

    models: Positional[list[str]]
    """Run folders, model files, demo-soft, demo-hard, demo-best or hf://owner/name."""
    photo: Path
    """The photograph."""
    out: Path
    """The .pdf, .svg or .png file to write. In PDF and SVG, the text can be selected and edited."""
    words: list[str] = field(default_factory=list)
    """Draw only these words' panels."""
    text: DisallowNone[str | None] = None
    """Teacher-force this caption in every model, instead of letting each write its own."""
    region: str | None = None
    """Attend only to this box: left,top,right,bottom, from 0 to 1, such as 0,0.5,0.5,1."""
    map: Literal["attention", "posterior"] = "attention"
    """Draw the attention before each word, or the posterior over cells given the word (votes)."""
    attribution: list[Literal["gradient", "occlusion", "integrated-gradients"]] = field(
        default_factory=list
    )
    """Add a row for each of these methods, showing which pixels the words depend on."""
    style: Literal["heat", "spotlight"] = "heat"
    """heat draws a map in colour; spotlight dims the rest of the photograph."""
    columns: int = 8
    """The number of panels on each line."""


def run_figure(arguments: Sequence[str]) -> None:
    flags = parse(FigureFlags, "figure", arguments)
    models = list(dict.fromkeys(flags.models))
    if not models:
        raise CaptioningError("Give one or more models, such as: demo-soft demo-hard.")
    from captioning.cli.caption import CUT_MARK, warnings
    from captioning.runs.models import labels
    from captioning.viz import figures

    figures.format_of(flags.out)  # before the slow part
    files.protect_inputs([flags.out], [flags.photo])
    outputs.refuse_foreign(flags.out)
    rows = []
    for label, model in zip(labels(models), map(flags.open, models), strict=True):
        caption = (
            model.caption(flags.photo, region=flags.region)
            if flags.text is None
            else model.explain(flags.photo, flags.text, region=flags.region)
        )
        heading = f"{label}: {caption.text}{CUT_MARK if caption.cut else ''}"
        say(heading)
        say(warnings(caption), aside=True)
        drawing = caption.drawing(flags.map, flags.style)
        rows.append((heading, drawing))
        shown: dict[str, Any] = {"region": flags.region, "attention": caption.unrepeatable_maps}
        for method in dict.fromkeys(flags.attribution):
            with waiting(f"Attributing the words by {method}"):
                found = model.attribute(flags.photo, caption.text, method, **shown)
            rows.append((f"{label}, by {method}", drawing.attributed(method, found)))
    figures.save_figure(
        flags.out, rows, flags.columns, model.vocabulary.split(" ".join(flags.words))
    )
    say(f"Figure: {flags.out}")

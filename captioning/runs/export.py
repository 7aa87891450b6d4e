"""A model as a folder for the Hugging Face Hub: its file, and a card."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from captioning.runs import models
from captioning.runs.folder import Run
from captioning.system import files, plugins
from captioning.system.console import as_markdown, log
from captioning.system.errors import CaptioningError

CARD = "README.md"


def refuse_overwriting(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Raises if the export would replace a different file, or another export's card.

    The card is written last, so an identical file without one is left from a killed export.
    """
    for name in (CARD, *contents):
        file = folder / name
        if file.exists() and (name == CARD or file.read_bytes() != contents[name]):
            raise CaptioningError(
                f"{file} exists, and nothing was overwritten. Delete it, or give another folder."
            )


def export(
    model: str, folder: Path, credit: str | None, onnx: Mapping[str, bytes], int8: bool
) -> list[models.Origin]:
    """Writes the model, the files in `onnx` and a card. Returns its and its ancestors' origins."""
    settings, tensors, header = models.read_model(model)
    settings = replace(settings, credit=credit or settings.credit)
    if settings.encoder_weights:
        log.warning(
            "The model needs its encoder's weights, %s. Copy them into %s.",
            *(settings.encoder_weights, folder),
        )
    ancestors = header["ancestors"]
    own = models.origin(str(folder), settings)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("captioning.runs", "."), trim_blocks=True, autoescape=False
    )
    pages.filters["code"] = lambda text: f"`{' '.join(str(text).replace('`', ' ').split())}`"
    pages.filters["text"] = as_markdown
    text = pages.get_template("card.md").render(
        own=own,
        ancestors=ancestors,
        config=models.shareable(settings, remember=False)["config"],
        words=len(header["words"]),
        images=len(tensors["seen"]),
        plugins=[part for part in settings.parts if plugins.is_plugin(part)],
        summary=_own_summary(models.model_file(model)),
        onnx=onnx and ("int8" if int8 else "fp32"),
    )
    contents = {**onnx, models.FILE: models.shared_file(settings, tensors, header)}
    refuse_overwriting(folder, contents)
    files.remove_partial_files(folder, everything=True)  # a killed export may have left some
    for name, content in contents.items():
        files.write_bytes(folder / name, content)
    files.write_text(folder / CARD, text.rstrip() + "\n")
    return [own, *ancestors]


def _own_summary(file: Path) -> dict[str, Any]:
    """The summary of the run whose folder holds `file`, if its scores are of this very model."""
    run = Run(file.parent)
    if not run.finished:
        return {}
    summary = run.summary()
    return summary if summary["model"] == files.content_hash(file) else {}

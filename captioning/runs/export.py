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
    """The card is written last. Without one, a file may be what a killed export of ours wrote."""
    for name in (CARD, *contents):
        if (file := folder / name).exists() and (
            name == CARD or file.read_bytes() != contents[name]
        ):
            raise CaptioningError(
                f"{file} exists, and nothing was overwritten. Delete it, or give another folder."
            )


def export(
    model: str, folder: Path, credit: str | None, onnx: Mapping[str, bytes], int8: bool
) -> list[models.Origin]:
    """Writes the files of `onnx` too. Returns the model's origin, and then its ancestors'."""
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
    for partial in folder.glob(".partial-*"):  # of a killed export, perhaps in another container
        partial.unlink()
    for name, content in contents.items():
        files.write_bytes(folder / name, content)
    files.write_text(folder / CARD, text.rstrip() + "\n")
    return [own, *ancestors]


def _own_summary(file: Path) -> dict[str, Any]:
    """That of the run around `file`, unless the run made another model than this one."""
    if not (run := Run(file.parent)).finished:
        return {}
    summary = run.summary()
    return summary if summary["model"] == files.content_hash(file) else {}

"""A model as a folder for the Hugging Face Hub: its file, and a card."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from captioning.runs import models
from captioning.runs.folder import Run
from captioning.system import files, plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError

CARD = "README.md"


def refuse_overwriting(folder: Path, more_files: Iterable[str] = ()) -> None:
    if taken := [name for name in (CARD, models.FILE, *more_files) if (folder / name).exists()]:
        raise CaptioningError(
            f"{folder / taken[0]} exists, and nothing was overwritten. Delete it, or give another "
            "folder."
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
    ancestors = header.get("ancestors", [])
    if settings.init and not ancestors:  # an earlier release kept only the name
        ancestors = [models.Origin(name=models.public_name(settings.init), data=[], credit=None)]
    own = models.origin(str(folder), settings)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("captioning.runs", "."), trim_blocks=True, autoescape=False
    )
    pages.filters["code"] = lambda text: f"`{' '.join(str(text).replace('`', ' ').split())}`"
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
    for name, content in onnx.items():
        files.write_bytes(folder / name, content)
    models.write_shared(folder / models.FILE, settings, tensors, header)
    files.write_text(folder / CARD, text.rstrip() + "\n")
    return [own, *ancestors]


def _own_summary(file: Path) -> dict[str, Any]:
    """That of the run around `file`, unless the run made another model than this one."""
    if not (run := Run(file.parent)).finished:
        return {}
    summary = run.summary()
    made = summary.get("model") or (run.model_file.exists() and files.content_hash(run.model_file))
    return summary if made == files.content_hash(file) else {}

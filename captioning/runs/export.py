"""A model as a folder for the Hugging Face Hub: its file, and a card."""

from pathlib import Path

import jinja2

from captioning.runs import models
from captioning.runs.folder import Run
from captioning.system import files, plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError


def export(model: str, folder: Path) -> None:
    settings, tensors, header = models.read_model(model)
    card, file = folder / "README.md", folder / models.FILE
    if taken := [path for path in (card, file) if path.exists()]:
        raise CaptioningError(
            f"{taken[0]} exists, and nothing was overwritten. Delete it, or give another folder."
        )
    shared = models.shareable(settings, remember=False)
    if settings.encoder_weights:
        log.warning(
            "The model needs its encoder's weights, %s. Copy them into %s.",
            *(settings.encoder_weights, folder),
        )
    run = Run(models.model_file(model).parent)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("captioning.runs", "."), trim_blocks=True, autoescape=False
    )
    pages.filters["code"] = lambda text: f"`{' '.join(str(text).replace('`', ' ').split())}`"
    text = pages.get_template("card.md").render(
        name=folder.absolute().name,
        config=shared["config"],
        data=" + ".join(
            data.removeprefix(models.ELIDED)
            for data in (shared["config"]["data"], *shared["config"]["more_data"])
        ),
        words=len(header["words"]),
        images=len(tensors["seen"]),
        plugins=[part for part in settings.parts if plugins.is_plugin(part)],
        test=run.summary()["test"] if run.finished else {},
    )
    models.write_shared(file, settings, tensors, header)
    files.write_text(card, text + "\n")

"""From MODEL, as a user names it, to a model file and what it holds."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from captioning import hub
from captioning.errors import CaptioningError
from captioning.runs import paths
from captioning.runs.formats import parse_settings, read_tensors
from captioning.settings import Settings

FILE = "model.safetensors"
DEMO_FOLDER = Path(__file__).parents[1] / "demo"
DEMOS = ("demo-soft", "demo-hard")


def is_path(model: str | Path) -> bool:
    """A model of the user's own comes before a demo model of the same name."""
    if str(model) in DEMOS:
        return os.path.isfile(model) or Path(model, FILE).is_file()
    return not hub.is_address(str(model))


def model_file(model: str | Path) -> Path:
    """Of a run folder, a file, a demo model's name or hf://owner/name, which is fetched."""
    if is_path(model):
        return Path(model, FILE) if Path(model).is_dir() else Path(model)
    if str(model) in DEMOS:
        return DEMO_FOLDER / f"{model}.safetensors"
    return hub.fetch_file(str(model), FILE)


def labels(models: list[str]) -> list[str]:
    """A short name for each, or its whole name where two would be alike."""

    def short(model: str) -> str:
        path = Path(os.path.abspath(model))
        return path.parent.name if path.name == FILE else path.name.removesuffix(".safetensors")

    names = [short(model) for model in models]
    return [m if names.count(name) > 1 else name for name, m in zip(names, models, strict=True)]


def read_model(model: str | Path) -> tuple[Settings, dict[str, Tensor], dict[str, Any]]:
    """Its settings, tensors and header. Nothing is imported."""
    if not (file := model_file(model)).is_file():
        raise CaptioningError(
            f"{file} does not exist. Give a model file, a run folder that has trained for an "
            f"epoch, {', '.join(DEMOS)} or hf://owner/name."
        )
    tensors, header = read_tensors(file, "model")
    return paths.restored(parse_settings(header, file), header, file), tensors, header

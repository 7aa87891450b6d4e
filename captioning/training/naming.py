"""A run's default folder: the data, the kind of attention, and what is not a default."""

import hashlib
import re
from pathlib import Path
from typing import Any

from captioning.config import PRESETS, Config

BY_VALUE = {"score", "window", "estimator", "encoder", "optimizer", "schedule"}
UNNAMED = {
    "data",
    "images",
    "encoder_weights",
    "image_column",
    "caption_column",
    "delimiter",
    "encoding",
}
LONGEST = 120


def data_name(data: str) -> str:
    """A file with a common name, like captions.csv, goes by its folder's."""
    path = Path(data).resolve()
    if not path.is_file():
        return _safe(path.name)
    common = path.stem.lower() in (
        "captions",
        "metadata",
        "annotations",
        "data",
        "results",
        "model",
    )
    return _safe(path.parent.name if common else path.stem)


def settings_name(config: Config) -> str:
    """Such as hard-dot-seed1, counted from the preset that is nearest."""
    names = []
    for preset in PRESETS:
        changes = config.differences(Config.from_preset(preset, config.attention))
        words = [_word(name, value) for name, (value, _) in changes.items() if name not in UNNAMED]
        words.sort(key=lambda word: word.startswith("seed"))
        names.append([config.attention] + [preset] * (preset != "default") + words)
    name = _safe("-".join(sorted(names, key=len)[0]))
    if len(name) > LONGEST:
        name = f"{name[: LONGEST - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return name


def default_folder(config: Config) -> Path:
    return Path("runs", f"{data_name(config.data)}-{settings_name(config)}")


def _word(name: str, value: Any) -> str:
    if name in BY_VALUE:
        return "paper-estimator" if value == "paper" else str(value)
    if name == "init":
        return f"from-{data_name(value)}"
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return name if value else f"no-{name}"
    return f"{name}{value:g}" if isinstance(value, float) else f"{name}{value}"


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)

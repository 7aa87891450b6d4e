"""A run's default folder: the data, the kind of attention, and what is not a default."""

import hashlib
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from captioning.config.options import ADAMW, OPERATIONAL, PRESETS, USUAL, Config, PresetName, Source

BY_VALUE = {
    *("score", "window", "readout", "estimator", "encoder", "decoder"),
    *("optimizer", "schedule", "precision"),
}
UNNAMED = OPERATIONAL | {
    *("data", "more_data", "val_images", "test_images"),
    "images",
    "encoder_weights",
    "image_column",
    "caption_column",
    "split_column",
    "caption_separator",
    "delimiter",
    "encoding",
    "tokenizer",
    "credit",
}
LONGEST = 120


def data_name(data: str) -> str:
    """A file with a common name, like captions.csv, goes by its folder's."""
    path = Path(data).resolve()
    if not path.is_file():
        return safe(path.name)
    common = path.stem.lower() in (
        "captions",
        "metadata",
        "annotations",
        "data",
        "results",
        "model",
    )
    return safe(path.parent.name if common else path.stem)


def source_name(source: Source) -> str:
    """Such as coco-5k+flickr8k, or holiday-test500."""
    names = [data_name(data) for data in (source.data, *source.more_data)]
    sizes = {"val": source.val_images, "test": source.test_images}
    name = "+".join(names) + "".join(f"-{split}{n}" for split, n in sizes.items() if n)
    return _shortened(name) if source.more_data else name


def settings_name(config: Config, usual: dict[str, Any] = USUAL) -> str:
    """Such as hard-dot-seed1, counted from the preset that is nearest."""
    nearest = min(PRESETS, key=lambda preset: len(_departures(config, preset, usual)))
    departures = _departures(config, nearest, usual)
    words = [_word(name, value) for name, value in departures.items() if value is not None]
    words.sort(key=lambda word: word.startswith("seed"))
    preset = [] if nearest == "default" else [nearest]
    return _shortened(safe("-".join([config.attention, *preset, *words])))


def _shortened(name: str) -> str:
    if len(name) <= LONGEST:
        return name
    return f"{name[: LONGEST - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def default_folder(config: Config) -> Path:
    """AdamW's settings are left out of it, since released commands find their folders so."""
    return Path("runs", f"{source_name(config)}-{settings_name(config, USUAL | ADAMW)}")


def _departures(config: Config, preset: PresetName, usual: dict[str, Any]) -> dict[str, Any]:
    weights = config.encoder_weights if preset == "faithful" else None  # they choose its encoder
    ours, theirs = (
        {k: usual.get(k) if v is None else v for k, v in asdict(side).items()}
        for side in (config, Config.from_preset(preset, config.attention, encoder_weights=weights))
    )
    return {k: v for k, v in ours.items() if k not in UNNAMED and v != theirs[k]}


def _word(name: str, value: Any) -> str:
    if name in BY_VALUE:
        return "paper-estimator" if value == "paper" else str(value)
    if name == "init":
        return f"from-{data_name(value)}"
    if name == "reward":
        return f"reward-{value}"
    name = name.replace("_", "-")
    if isinstance(value, tuple):
        return name + "-".join(map(str, value)) if value else f"no-{name}"
    if isinstance(value, bool):
        return name if value else f"no-{name}"
    return f"{name}{value:g}" if isinstance(value, float) else f"{name}{value}"


def safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)

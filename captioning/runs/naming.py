"""A run's default folder: the data, the kind of attention, and the settings that were given."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from captioning.config.settings import OPERATIONAL, Source

BY_VALUE = {
    *("preset", "score", "window", "readout", "estimator", "encoder", "decoder"),
    *("optimizer", "schedule", "precision", "tokenizer"),
}
# Paths and how to read them make poor names. Runs that differ only in these get a hash instead.
UNNAMED = (
    {*vars(Source()), "encoder_weights", "credit"} - {"keep_copies", "copy_rule"} - OPERATIONAL
)
COMMON_STEMS = ("captions", "metadata", "annotations", "data", "results", "model")
LONGEST = 120


def data_name(data: str) -> str:
    """A short name for a data set. A file such as captions.csv is named after its folder."""
    path = Path(data).resolve()
    if not path.is_file():
        return safe(path.name)
    return safe(path.parent.name if path.stem.lower() in COMMON_STEMS else path.stem)


def source_name(source: Source) -> str:
    """Such as coco-5k+flickr8k, or holiday-test500."""
    names = [data_name(data) for data in (source.data, *source.more_data)]
    sizes = {"val": source.val_images, "test": source.test_images}
    name = "+".join(names) + "".join(f"-{split}{n}" for split, n in sizes.items() if n)
    return shortened(name) if source.more_data else name


def settings_name(attention: str, given: Mapping[str, Any]) -> str:
    """Such as hard-dot-seed1."""
    names = [name for name in given if name not in {"attention", *UNNAMED, *OPERATIONAL}]
    names.sort(key=lambda name: (name == "seed", name == "precision"))
    return shortened(safe("-".join([attention, *(word_for(name, given[name]) for name in names)])))


def word_for(name: str, value: Any) -> str:
    """How one setting appears in a run's name."""
    if (name, value) == ("estimator", "paper"):  # "paper" alone is the preset
        return "paper-estimator"
    if name in BY_VALUE:
        return str(value).removesuffix(")")  # which ends a plug-in's arguments
    if name == "loss" and value:
        return "-".join(term.removesuffix(")") for term in value)
    if name == "init" and value:
        return f"from-{data_name(value)}"
    name = name.replace("_", "-")
    if value is None or value is False or value == ():
        return f"no-{name}"
    if isinstance(value, tuple):
        return name + "-".join(map(str, value))
    if isinstance(value, str):
        return f"{name}-{value}"
    return name if value is True else f"{name}{value}".removesuffix(".0")


def shortened(name: str, longest: int = LONGEST) -> str:
    return name if len(name) <= longest else f"{name[: longest - 9]}-{short_hash(name)}"


def short_hash(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:8]


def safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)

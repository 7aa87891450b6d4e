"""Flags from dataclasses."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

import tyro

from captioning.config.settings import PrecisionName

if TYPE_CHECKING:
    from captioning.inference.captioner import Captioner

T = TypeVar("T")


def parse(kind: type[T], command: str, arguments: Sequence[str], **options: Any) -> T:
    """Also takes what a W&B sweep writes: `--batch_size=32` and `--intra=True`."""
    words = []
    for word in arguments:
        name, _, value = word.partition("=")
        if name.startswith("--") and value.lower() in ("true", "false"):
            word = name if value.lower() == "true" else f"--no-{name[2:]}"
        words.append(word)
    return tyro.cli(kind, prog=f"captioning {command}", args=words, **options)


@dataclass(frozen=True, kw_only=True)
class Opening:
    """How a model is opened."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:<n> or mps."""
    precision: PrecisionName | None = None
    """Else the model's own, or fp32 where the device has no bf16."""
    trust: bool = False
    """Import the plug-ins that the model names, which runs their code."""
    encoder_weights: str | None = None
    """Where the encoder's weights file is now, if the model was trained with a local one."""

    def open(self, model: str) -> "Captioner":
        from captioning.inference.captioner import load

        with nullcontext() if self.trust else _hidden("wandb"):  # a plug-in may want it
            return load(model, **{x.name: getattr(self, x.name) for x in fields(Opening)})


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    """timm imports wandb if it can, which is a tenth of the wait for the first caption."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(module, None)
    try:
        yield
    finally:
        if modules[module] is None:
            del modules[module]


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Opening):
    """What `evaluate` and `caption` share."""

    model: tyro.conf.Positional[str]
    """A run folder, a model file, demo-soft, demo-hard or hf://owner/name."""
    beam: int | None = None
    """Beam width; else the model's own."""
    readout: str | None = None
    """In place of its own read-out: expected, argmax, sample, marginal or module:Class."""
    json: bool = False
    """Print JSON alone."""

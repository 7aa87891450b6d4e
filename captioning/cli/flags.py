"""Parses command-line flags into dataclasses, and holds the flags that commands share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_type_hints

import tyro

from captioning.config.settings import PrecisionName

if TYPE_CHECKING:
    from captioning.inference.captioner import Captioner

T = TypeVar("T")


def parse(kind: type[T], command: str, arguments: Sequence[str], **options: Any) -> T:
    """Builds the dataclass `kind` from a command's arguments.

    It also takes flags as a W&B sweep writes them: `--batch_size=32` and `--intra=True`. After any
    flag that is not a switch, "true" and "false" are ordinary words.
    """
    opposites = {f"--{name}": f"--no-{name}" for name in _switches(kind)}
    opposites |= {off: on for on, off in opposites.items()}
    words = list(arguments)
    end = words.index("--") if "--" in words else len(words)  # what follows is not a flag
    for number, word in enumerate(words[:end]):
        name, _, value = word.partition("=")
        name = name.replace("_", "-")
        if name in opposites and value.lower() in ("true", "false"):
            words[number] = name if value.lower() == "true" else opposites[name]
    return tyro.cli(kind, prog=f"captioning {command}", args=words, **options)


def _switches(kind: type) -> set[str]:
    """The flags of a dataclass, and of those nested in it, that are simply on or off."""
    found = set()
    for name, hint in get_type_hints(kind).items():
        if is_dataclass(hint) and isinstance(hint, type):
            found |= _switches(hint)
        elif hint is bool or bool in get_args(hint):
            found.add(name.replace("_", "-"))
    return found


@dataclass(frozen=True, kw_only=True)
class Opening:
    """The flags that say how a model is loaded."""

    device: str = "auto"
    """Where to run the model: auto, cpu, cuda, cuda:<n> or mps."""
    precision: PrecisionName | None = None
    """The precision to run in. Default: the model's, or fp32 if the device has no bf16."""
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
    """Makes importing `module` fail for a while.

    timm imports wandb if it can, which would add a tenth to the wait for the first caption.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault(module, None)
    try:
        yield
    finally:
        if modules[module] is None:
            del modules[module]


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Opening):
    """The flags that `evaluate`, `faithfulness` and `caption` share."""

    model: tyro.conf.Positional[str]
    """A run folder, a model file, demo-soft, demo-hard, demo-best or hf://owner/name."""
    beam: int | None = None
    """The width of the beam search. Default: the model's."""
    readout: str | None = None
    """The read-out: expected, argmax, sample, marginal or module:Class. Default: the model's."""
    json: bool = False
    """Print only JSON."""

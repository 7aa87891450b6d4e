from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.cli.train import show
from captioning.config import WandbMode
from captioning.console import waiting


@dataclass(frozen=True)
class Flags:
    """Continue a run that was stopped, with the settings that it was started with."""

    run: Positional[str]
    """The run folder."""
    data: str | None = None
    """Where the run's data is now, if it has moved. It must be the same data."""
    images: str | None = None
    """Where its photographs are now."""
    device: str | None = None
    """Another device than the run's."""
    cache: str | None = None
    """Another cache folder than the run's."""
    wandb: WandbMode | None = None
    """Another W&B mode than the run's."""
    trust: bool = False
    """Import the plug-ins that the run names, which runs their code."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "resume", arguments)
    with waiting("Starting PyTorch"):
        from captioning.training.pipeline import resume

    show(resume(**asdict(flags)))

"""A run that has begun goes on only with its own settings, data and encoder."""

from dataclasses import replace
from typing import Any

from captioning import devices, distributed
from captioning.config import OPERATIONAL, Config, flag
from captioning.errors import CaptioningError
from captioning.runs.folder import Run
from captioning.settings import Settings
from captioning.training.idle import idle_settings
from captioning.training.resolving import Amount, check, resolve


def settled(
    run: Run, config: Config, amount: Amount, automatic: devices.Precision, moved: bool
) -> Settings:
    """A run that has begun keeps its settings, its precision and its tokenizer among them."""
    begun = distributed.from_main(run.settings() if run.config_file.exists() else None)
    if begun:
        config = replace(config, tokenizer=config.tokenizer or begun.tokenizer)
    settings = resolve(config, amount, begun.precision if begun else automatic)
    check(settings)
    if not begun:
        return settings
    begun = replace(begun, data=settings.data, images=settings.images) if moved else begun
    _refuse_other_settings(run, begun, settings)
    return replace(begun, **{name: getattr(settings, name) for name in OPERATIONAL - {"trust"}})


def _refuse_other_settings(run: Run, begun: Settings, settings: Settings) -> None:
    idle = idle_settings(settings)
    if changes := {k: pair for k, pair in settings.differences(begun).items() if k not in idle}:
        lines = [f"  {flag(name)}: {old} there, {new} now" for name, (new, old) in changes.items()]
        raise CaptioningError(
            f"{run.folder} holds a run with other settings, and nothing was changed:\n"
            + "\n".join(lines)
            + "\nGive another --out, or continue that run with `captioning resume`, which takes "
            "--data and --images if they have moved."
        )


def start_or_check(run: Run, settings: Settings, origins: dict[str, Any], moved: bool) -> None:
    if not run.config_file.exists():
        run.create(settings, origins)
    if not moved:  # another process may have come first
        _refuse_other_settings(run, run.settings(), settings)
    for key, what in (("data", "photographs or captions"), ("encoder", "encoder's weights")):
        if run.provenance()[key] != origins[key]:
            raise CaptioningError(
                f"The {what} have changed since {run.folder} was started, and nothing was "
                "overwritten. Restore them, or train anew with another --out."
            )
    if moved:
        run.relocate(settings.data, settings.images)

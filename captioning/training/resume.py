"""Checkpoints, and the checks that a resumed run still has its own settings, data and encoder."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from captioning.config.options import OPERATIONAL, Config, flag
from captioning.config.settings import Settings
from captioning.runs import formats
from captioning.runs.folder import Run
from captioning.system import devices, distributed
from captioning.system.errors import CaptioningError
from captioning.training.defaults import Amount, refuse_conflicts, resolve, unused_settings


@dataclass
class Progress:
    """Batches and random draws follow from `step`, so no generator's state is kept."""

    step: int = 0
    epoch: int = 0  # epochs trained and validated
    best_epoch: int = 0
    best_cider: float = -1.0
    seconds: float = 0.0  # in training steps
    metrics_bytes: int = 0  # of metrics.jsonl, up to this step
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # name -> [sum, tokens]
    reward_from: int | None = None  # the epochs that came before the self-critical stage
    likelihood_cider: float | None = None  # the best until then
    wandb_id: str | None = None


def save_checkpoint(
    path: Path, objective: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
) -> None:
    if distributed.is_main():
        tensors = {f"objective.{name}": x for name, x in objective.state_dict().items()}
        for index, parameter in enumerate(objective.parameters()):
            state = optimizer.state.get(parameter, {})
            tensors |= {f"optimizer.{index}.{name}": x for name, x in state.items()}
        formats.write_tensors(path, "checkpoint", tensors, {"progress": asdict(progress)})


def restore_checkpoint(
    path: Path, objective: nn.Module, optimizer: torch.optim.Optimizer
) -> Progress:
    """Rank 0 reads the file for all, since the other machines may not have it."""
    found = (
        formats.read_tensors(path, "checkpoint")
        if distributed.is_main() and path.exists()
        else None
    )
    if (found := distributed.from_main(found)) is None:
        return Progress()
    tensors, header = found
    weights = {}
    # The file numbers the parameters as the model does, and the optimiser group by group.
    grouped = (parameter for group in optimizer.param_groups for parameter in group["params"])
    numbers = {parameter: number for number, parameter in enumerate(grouped)}
    parameters = list(objective.parameters())
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        owner, name = key.split(".", 1)
        if owner == "objective":
            weights[name] = tensor
        else:
            index, name = name.split(".")
            state[numbers[parameters[int(index)]]][name] = tensor
    objective.load_state_dict(weights)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
    return Progress(**header["progress"])


def settled(
    run: Run, config: Config, amount: Amount, automatic: devices.Precision, moved: bool
) -> Settings:
    """A run that has begun keeps its settings, its precision and its tokenizer among them."""
    begun = distributed.from_main(run.settings() if run.config_file.exists() else None)
    if begun:
        config = replace(config, tokenizer=config.tokenizer or begun.tokenizer)
        version = distributed.from_main(run.version)
        config = formats.with_released_defaults(config, version, amount.images)
    settings = resolve(config, amount, begun.precision if begun else automatic)
    refuse_conflicts(settings)
    if not begun:
        return settings
    begun = replace(begun, **_places(settings)) if moved else begun
    _refuse_other_settings(run, begun, settings)
    return replace(begun, **{name: getattr(settings, name) for name in OPERATIONAL - {"trust"}})


def _places(settings: Settings) -> dict[str, Any]:
    return {"data": settings.data, "more_data": settings.more_data, "images": settings.images}


def _refuse_other_settings(run: Run, begun: Settings, settings: Settings) -> None:
    unused = unused_settings(settings)
    if changes := {k: pair for k, pair in settings.differences(begun).items() if k not in unused}:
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
        lasting = key == "data" or formats.has_lasting_digest(run.version, settings.encoder)
        if lasting and run.provenance()[key] != origins[key]:
            raise CaptioningError(
                f"The {what} have changed since {run.folder} was started, and nothing was "
                "overwritten. Restore them, or train anew with another --out."
            )
    if moved:
        run.amend(_places(settings))

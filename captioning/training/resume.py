"""Checkpoints, and the checks that a resumed run still has its own settings, data and encoder."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from captioning.config.settings import Settings, flag
from captioning.data.sources import absolute, is_named
from captioning.runs import formats
from captioning.runs.folder import Run
from captioning.system import distributed
from captioning.system.console import quoted
from captioning.system.errors import CaptioningError
from captioning.training.conflicts import unused_settings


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
    path: Path,
    objective: nn.Module,
    optimizer: torch.optim.Optimizer,
    progress: Progress,
    words: Sequence[str],
) -> None:
    if distributed.is_main():
        tensors = {f"objective.{name}": x for name, x in objective.state_dict().items()}
        for index, parameter in enumerate(objective.parameters()):
            state = optimizer.state.get(parameter, {})
            tensors |= {f"optimizer.{index}.{name}": x for name, x in state.items()}
        header = {"progress": asdict(progress), "words": words}
        formats.write_tensors(path, "checkpoint", tensors, header)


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


def refuse_other_settings(run: Run, begun: Settings, settings: Settings) -> None:
    unused = unused_settings(settings)
    if changes := {k: pair for k, pair in settings.differences(begun).items() if k not in unused}:
        lines = [f"  {flag(name)}: {old} there, {new} now" for name, (new, old) in changes.items()]
        raise CaptioningError(
            f"{run.folder} holds a run with other settings, and nothing was changed:\n"
            + "\n".join(lines)
            + f"\nGive another --out, or continue that run: captioning resume {quoted(run.folder)}"
            "\nThat command takes --data and --images, if they have moved."
        )


def refuse_other_inputs(run: Run, provenance: dict[str, Any]) -> None:
    for key, what in (("data", "photographs or captions"), ("encoder", "encoder's weights")):
        if run.provenance()[key] not in (None, provenance[key]):  # None: it was not recorded
            raise CaptioningError(
                f"The {what} have changed since {run.folder} was started, and nothing was "
                "overwritten. Restore them, or train anew with another --out."
            )


def new_places(
    begun: Settings,
    data: str | Path | None,
    more_data: Sequence[str | Path],
    images: str | Path | None,
) -> dict[str, Any]:
    """The settings that change when a run's data has moved. Raises if a place is not there."""
    moved: dict[str, Any] = {}
    if data:
        moved["data"] = absolute(str(data))
        if begun.images and not os.path.exists(begun.images):
            moved["images"] = None
    if more_data:
        moved["more_data"] = tuple(absolute(str(place)) for place in more_data)
    if images:
        moved["images"] = os.path.abspath(os.path.expanduser(images))
    places = moved.get("data", begun.data), *moved.get("more_data", begun.more_data)
    for place in places:
        if not (is_named(place) or os.path.exists(place) or glob.glob(place, recursive=True)):
            option = "--data" if place == places[0] else "--more-data, with any others in order"
            raise CaptioningError(
                f"The run's data, {place}, is no longer there. Give its new place as {option}."
            )
    return moved

"""A checkpoint: the latest weights, the optimiser's state, and how far the run has come."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from captioning.runs import formats
from captioning.system import distributed


@dataclass
class Progress:
    """Where a run stands. Batches and random numbers follow from `step`, so need no state."""

    step: int = 0
    epoch: int = 0  # epochs trained and validated
    best_epoch: int = 0
    best_cider: float = -1.0
    seconds: float = 0.0  # spent in training steps
    metrics_bytes: int = 0  # the length of metrics.jsonl at this step
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # name -> [sum, tokens]
    reward_from: int | None = None  # the epoch at which the self-critical stage began
    likelihood_cider: float | None = None  # the best validation CIDEr before that stage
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
    """Loads the checkpoint, if there is one. Rank 0 reads it for all, as others may lack it."""
    found = (
        formats.read_tensors(path, "checkpoint")
        if distributed.is_main() and path.exists()
        else None
    )
    found = distributed.from_main(found)
    if found is None:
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


def read_progress(path: Path) -> Progress:
    """How far a run has come, by its checkpoint. A run without one is at its start."""
    if not path.exists():
        return Progress()
    return Progress(**formats.read_tensors(path, "checkpoint")[1]["progress"])

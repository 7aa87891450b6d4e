"""All that resuming needs, in one file. Writing it is the run's commit point."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from captioning import distributed
from captioning.runs import formats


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


def save(
    path: Path, objective: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
) -> None:
    if distributed.is_main():
        tensors = {f"objective.{name}": x for name, x in objective.state_dict().items()}
        for index, parameter in enumerate(objective.parameters()):
            state = optimizer.state.get(parameter, {})
            tensors |= {f"optimizer.{index}.{name}": x for name, x in state.items()}
        formats.write_tensors(path, "checkpoint", tensors, {"progress": asdict(progress)})


def restore(path: Path, objective: nn.Module, optimizer: torch.optim.Optimizer) -> Progress:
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

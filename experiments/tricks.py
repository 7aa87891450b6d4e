"""What each speed trick is worth: a step's time without it, over its time with it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import tyro

from captioning.model import layers
from captioning.model.attention import additive
from captioning.model.decoder import Decoder
from captioning.model.votes import Votes
from captioning.system.process import tune
from experiments import workload
from experiments.timing import Work, interleaved

WITHOUT: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "nothing": nullcontext,
    "the whole-caption path": partial(patch.object, Votes, "forward", Decoder.forward),
    "the blocked additive score": partial(patch.object, additive, "LIMIT", 0),
    "our dropout": partial(patch.object, layers.Dropout, "forward", torch.nn.Dropout.forward),
    "oneDNN's products": partial(patch.object, layers, "prefers_onednn", lambda: False),
}


def main(rounds: int = 5) -> None:
    """A soft step of `votes` on a CPU in fp32, at each of the benchmark's grids."""
    tune()
    cpu = torch.device("cpu")
    for name, grid in workload.GRIDS.items():
        step = workload.our_step(workload.settings(), grid, cpu)
        batches = [workload.batch(number, grid, cpu) for number in range(rounds + 1)]

        def run(trick: str, number: int, step: Any = step, batches: Any = batches) -> None:
            with WITHOUT[trick]():
                step(batches[number])

        sides: dict[str, Work] = {trick: partial(run, trick) for trick in WITHOUT}
        took = interleaved(sides, rounds, cpu)
        for trick in list(WITHOUT)[1:]:
            print(f"{name} without {trick}: {took[trick] / took['nothing']:.2f}x")


if __name__ == "__main__":
    tyro.cli(main)

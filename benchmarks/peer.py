"""Times a training step against att2in2 of ruotianluo's ImageCaptioning.pytorch, at its widths.

    pip install six
    OMP_NUM_THREADS=1 python -m benchmarks.peer path/to/ImageCaptioning.pytorch

Both sides have 512 units everywhere and 9,490 words, and get the same batches of 7x7x2048 features,
with five captions an image. Both clip their gradient. att2in2 has no bf16 mode, so under bf16 it is
given torch's autocast, as we are. Our side is timed with Adam, as att2in2 uses, and with Muon.
"""

import importlib
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import tyro
from torch.nn import functional as F

from benchmarks import workload
from benchmarks.timing import Work, interleaved, processor
from captioning.cli import guarded
from captioning.data.vocabulary import PAD
from captioning.system import devices
from captioning.training.batches import Batch

GRID = workload.GRIDS["7x7"]


def peer_step(checkout: Path, precision: str) -> Callable[[Batch], None]:
    """Builds att2in2, and returns a step as its own training script takes it."""
    # Its package has our package's name, and its __init__ files import much that is not needed.
    for name, folder in (("peer", "captioning"), ("peer.models", "captioning/models")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(checkout / folder)]
    options = SimpleNamespace(
        **dict.fromkeys(("input_encoding_size", "rnn_size", "att_hid_size"), 512),
        **dict.fromkeys(("fc_feat_size", "att_feat_size"), GRID.depth),
        vocab_size=workload.WORDS - 1,
        vocab={},
        num_layers=1,
        drop_prob_lm=0.5,
    )
    model = importlib.import_module("peer.models.AttModel").Att2in2Model(options).train()
    optimizer = torch.optim.Adam(model.parameters(), 5e-4)

    def step(batch: Batch) -> None:
        features, targets = batch.features.float(), batch.tokens.flatten(0, 1)
        optimizer.zero_grad()
        with devices.autocast(devices.CPU, precision):
            log_probs = model(features.mean(1), features, F.pad(targets, (1, -1)), None)
        real = targets != PAD
        loss = -(log_probs.gather(2, targets[..., None])[..., 0] * real).sum() / real.sum()
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()

    return step


def main(checkout: tyro.conf.Positional[Path], rounds: int = 7) -> None:
    """Prints the median times, and ends with one line of JSON.

    Args:
        checkout: A clone of github.com/ruotianluo/ImageCaptioning.pytorch.
        rounds: The timed rounds, after one to warm up. The sides take turns in each.
    """
    batches = [workload.batch(number, GRID, devices.CPU) for number in range(rounds + 1)]
    found = {}
    for precision in ("bf16", "fp32") if devices.has_bf16(devices.CPU) else ("fp32",):
        steps = {"att2in2": peer_step(checkout, precision)}
        for decoder in ("votes", "xu"):
            for optimizer in ("adamw", "muon"):
                own = {"decoder": decoder, "optimizer": optimizer, "precision": precision}
                settings = workload.settings(attention_size=512, **own)
                steps[f"{decoder}, {optimizer}"] = workload.our_step(settings, GRID, devices.CPU)
        sides: dict[str, Work] = {
            side: partial(lambda step, number: step(batches[number]), step)
            for side, step in steps.items()
        }
        took = interleaved(sides, rounds, devices.CPU)
        found[precision] = {side: round(1000 * seconds, 1) for side, seconds in took.items()}
        for side, seconds in took.items():
            print(
                f"{precision} {side:<13}{1000 * seconds:6.0f} ms, {took['att2in2'] / seconds:.2f}x"
            )
    print(json.dumps({"processor": processor(), "threads": torch.get_num_threads(), "ms": found}))


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

"""The benchmark's headline: the training steps of the run that users get by default.

It calls `captioning.train` with the recipe for 6,000 photographs, so the widths, the optimiser, the
precision and the loading of batches from the feature cache are the real ones. Only the data is made
up: captions of COCO's lengths with a vocabulary of 3,000 words, and features of 7x7x2048.
"""

import csv
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import captioning
from benchmarks import workload
from benchmarks.timing import matmul_rate
from captioning.extend import Backbone
from captioning.runs.folder import Run
from captioning.system.console import log
from captioning.system.devices import Precision
from captioning.training import final_evaluation
from tests.fake_cuda import counts_per_step

WORDS, STEPS, BATCH = 3000, 16, 32  # STEPS is for one epoch
ARMS: dict[str, dict[str, Any]] = {
    "soft": {"attention": "soft"},
    "hard": {"attention": "hard", "anneal": 0},  # so that every timed step is a hard one
    "xu": {"attention": "soft", "decoder": "xu"},
}


class Features(Backbone):
    """Gives sparse cells of the default encoder's shape, at almost no cost."""

    image_size, signed = 32, False

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 2048, kernel_size=8, stride=4)

    def forward(self, images: Tensor) -> Tensor:
        return (self.patches(images) - 0.4).relu()


@contextmanager
def made_up_data() -> Iterator[captioning.Config]:
    """Yields the default run's `Config` on a temporary data set, with no output but its numbers."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name, Path(name, "captions.csv").open("w") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption", "split"])
        for number, split in enumerate(["train"] * STEPS * BATCH + ["val", "test"] * 4):
            pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(Path(name, f"{number}.png"))
            for length in workload.lengths(rng, (workload.CAPTIONS,)):
                caption = " ".join(f"w{word:.0f}" for word in workload.word_ids(rng, length))
                table.writerow([f"{number}.png", caption, split])
        file.flush()
        level = log.level
        log.setLevel("ERROR")
        with (
            mock.patch.dict(os.environ, CAPTIONING_METEOR="0"),
            mock.patch.object(final_evaluation, "OVERLAYS", 0),
        ):
            yield captioning.Config(
                data=file.name,
                encoder=f"{__name__}:Features",
                recipe_images=6000,
                min_count=1,
                max_vocabulary=WORDS,
                max_words=20,
                cache=Path(name, "cache"),
                out=Path(name, "run"),
                wandb="off",
            )
        log.setLevel(level)


def training(rounds: int, device: torch.device, precision: Precision) -> dict[str, float]:
    """Prints each arm's time for a step, and what a GPU would have to launch and wait for."""
    print(f"The default run's training steps: {BATCH} images, {WORDS:,} words, 7x7x2048")
    figures: dict[str, float] = {}
    with made_up_data() as common:
        for arm, own in ARMS.items():
            config = common.replace(**own, device=str(device), precision=precision)
            run = Run(Path(f"{common.out}-{arm}"))
            captioning.train(config.replace(epochs=rounds + 1, patience=rounds + 1, out=run.folder))
            ends = [row["seconds"] for row in run.metrics() if "seconds" in row]
            seconds = statistics.median(b - a for a, b in pairwise(ends)) / STEPS
            rate = statistics.median(matmul_rate(device, precision) for _ in range(3))
            tokens = BATCH * workload.CAPTIONS * workload.mean_tokens()
            work = workload.necessary_flops(run.settings(), workload.GRIDS["7x7"], tokens, WORDS)
            brief = config.replace(epochs=1, train_images=3 * BATCH, out=f"{run.folder}-counted")
            operations, waits = counts_per_step(brief.replace(device="cuda"))
            share = work / seconds / rate
            print(
                f"  {arm:<5}{1000 * seconds:6.0f} ms a step, {share:.0%} of the limit of "
                f"{rate / 1e9:.0f} GFLOP/s. On a GPU: {operations:,} operations, {waits} wait."
            )
            own_figures = {"ms": 1000 * seconds, "share": share, "gflops": rate / 1e9}
            own_figures |= {"operations": operations, "waits": waits}
            figures |= {f"job_{arm}_{name}": value for name, value in own_figures.items()}
    return figures

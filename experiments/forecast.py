"""How long runs will take on this machine, from timing a few steps of each."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from captioning.config import Config, known
from captioning.data.batches import Batch, pad
from captioning.data.sources import load_dataset
from captioning.data.text import Vocabulary, tokenize
from captioning.distributed import choose_device
from captioning.model.decoder import Decoder
from captioning.model.encoder import ENCODERS
from captioning.run import Run
from captioning.tokens import PAD
from captioning.training.loop import backpropagate
from captioning.training.objectives import build_objective

OVERHEAD = 1.2  # the optimiser, validation and saving
FIXED_SECONDS = 10  # reading the data, testing and drawing


def minutes_left(jobs: Sequence[tuple[Config, Run]]) -> float:
    """Early stopping can only shorten it."""
    seconds = 0.0
    for config, run in jobs:
        steps, each = _steps(replace(config, seed=0, out=None))
        done = run.metrics()[-1:] if run.metrics_file.exists() else []
        seconds += (steps - sum(row["step"] for row in done)) * each * OVERHEAD + FIXED_SECONDS
    return math.ceil(seconds / 60)


@functools.cache
def _steps(config: Config) -> tuple[int, float]:
    """A run's steps, and the seconds that one takes on its own captions and blank features."""
    captions = [e.captions for e in load_dataset(config, config.train_images).split("train")]
    config = config.resolved(max(len(captions), 1), sum(map(len, captions)))
    every = (text for image in captions for text in image)
    vocabulary = Vocabulary.build(every, known(config.min_count), config.max_vocabulary)
    tokens = pad(
        [
            [
                vocabulary.encode(tokenize(text), config.max_words)
                for text in image[: config.captions_per_image]
            ]
            for image in captions[: config.batch_size]
        ]
    )
    with torch.device("meta"):
        picture = torch.empty(1, 3, config.image_size, config.image_size)
        _, depth, rows, columns = ENCODERS[known(config.encoder)].build().eval()(picture).shape
    device = choose_device(config.device)
    decoder = Decoder(config, len(vocabulary), (rows, columns, depth))
    objective = build_objective(decoder, config).to(device)
    features = torch.rand(len(tokens), rows * columns, depth, device=device)
    batch = Batch(features, tokens, int((tokens != PAD).sum()))
    clock = []
    for done in (1.0, 0.125, 0.375, 0.625, 0.875):  # one to warm up, then across the schedule
        backpropagate(objective, batch, done, config.clip)[1].item()
        clock.append(time.perf_counter())
    steps = known(config.epochs) * math.ceil(len(captions) / config.batch_size)
    return steps, (clock[-1] - clock[0]) / (len(clock) - 1)

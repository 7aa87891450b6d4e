"""How long runs will take on this machine, from timing a few steps of each."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from captioning.comparison.jobs import Job
from captioning.config.options import Config
from captioning.data.sources import load_dataset
from captioning.data.vocabulary import PAD, Vocabulary
from captioning.encoders.encoder import Encoder, Grid
from captioning.model import build_decoder
from captioning.model.teacher_forcing import pad
from captioning.system.devices import choose_device, choose_precision
from captioning.training.batches import Batch
from captioning.training.defaults import Amount, resolve
from captioning.training.fine_tuning import with_parents_architecture
from captioning.training.loop import backpropagate
from captioning.training.objective import Objective

OVERHEAD = 1.2  # the optimiser, validation and saving
REWARD_COST = 3  # of a self-critical step, in plain ones
FIXED_SECONDS = 10  # reading the data, testing and drawing


def minutes_left(jobs: Sequence[Job]) -> int:
    """Early stopping, and running side by side, can only shorten it."""
    seconds = 0.0
    for _, config, run in jobs:
        steps, each = _steps(replace(config, seed=0, out=None))
        done = run.metrics()[-1:] if run.metrics_file.exists() else []
        seconds += (
            max(steps - sum(row["step"] for row in done), 0) * each * OVERHEAD + FIXED_SECONDS
        )
    return math.ceil(seconds / 60)


@functools.cache
def _grid(name: str, size: int, weights: str | None, side: int | None) -> Grid:
    return Encoder(name, size, weights, torch.device("cpu"), side).grid


@functools.cache
def _steps(config: Config) -> tuple[int, float]:
    """A run's steps, and the seconds that one takes on its own captions and made-up features."""
    dataset, device = load_dataset(config, config.train_images), choose_device(config.device)
    automatic = choose_precision("auto", device)
    settings = resolve(with_parents_architecture(config), Amount.of(dataset), automatic)
    images = [example.captions for example in dataset.split("train")]
    every = (text for captions in images for text in captions)
    vocabulary = Vocabulary.build(
        every, settings.min_count, settings.max_vocabulary, settings.tokenizer
    )
    tokens = pad(
        [
            [
                vocabulary.encode(vocabulary.split(text), settings.max_words)
                for text in captions[: settings.captions_per_image]
            ]
            for captions in images[: settings.batch_size]
        ]
    )
    grid = _grid(settings.encoder, settings.image_size, settings.encoder_weights, settings.grid)
    objective = Objective(build_decoder(settings, len(vocabulary), grid), settings).to(device)
    features = torch.rand(len(tokens), grid.rows * grid.columns, grid.depth, device=device)
    batch = Batch(features, tokens, int((tokens != PAD).sum()))
    clock = []
    for done in (1.0, 0.125, 0.375, 0.625, 0.875):  # one to warm up, then across the schedule
        backpropagate(objective, batch, done, settings.clip, settings.precision)[1].item()
        clock.append(time.perf_counter())
    epochs = 0 if settings.reward and settings.init else settings.epochs
    if settings.reward:
        epochs += REWARD_COST * settings.reward_epochs
    steps = epochs * math.ceil(len(images) / settings.batch_size)
    return steps, (clock[-1] - clock[0]) / (len(clock) - 1)

"""Format version 1, spelled out. What a release has written must open in every later one."""

import json
import math

import pytest
import safetensors.torch
import torch

import captioning
from captioning.model.encoder import Encoder
from captioning.run import Run
from captioning.training import checkpoint
from captioning.training.loop import build_optimizer
from captioning.training.objectives import build_objective

CONFIG = json.loads("""
{"data": "scenes", "images": null, "image_column": null, "caption_column": null, "delimiter":
null, "encoding": null, "cache": null, "attention": "hard", "out": null, "seed": 0,
"train_images": null, "init": null, "encoder": "resnet18", "encoder_weights": null, "image_size":
64, "score": "additive", "window": "global", "window_radius": 0.4, "intra": false, "intra_score":
"scaled-dot", "intra_heads": 4, "hidden_size": 4, "embedding_size": 4, "attention_size": 2,
"project_cells": true, "project_word": true, "min_count": 1, "max_vocabulary": 10000, "max_words":
4, "epochs": 8, "patience": 5, "batch_size": 16, "captions_per_image": 2, "optimizer": "adamw",
"lr": 0.003, "schedule": "cosine", "weight_decay": 0.05, "clip": 2.0, "dropout": 0.1,
"cell_dropout": 0.1, "label_smoothing": 0.1, "doubly_stochastic": 0.0, "focus": 0.0, "estimator":
"leave-one-out", "samples": 2, "reinforce_weight": 1.0, "entropy_weight": 0.02, "entropy_decay":
true, "discount": 0.5, "expected_share": 0.0, "anneal": 0.5, "temperature": 1.0, "beam": 3,
"length_penalty": 0.0, "device": "auto", "wandb": "auto", "checkpoint_seconds": 120}
""")
SHAPES = json.loads("""
{"cells.places": [4, 2], "cells.project.weight": [4, 512], "cells.project.bias": [4],
"cells.norm.weight": [4], "cells.norm.bias": [4], "cells.place.weight": [4, 2], "initial.weight":
[8, 4], "initial.bias": [8], "embedding.weight": [6, 4], "word_query.weight": [4, 4], "score.v":
[2], "score.w.weight": [2, 4], "score.u.weight": [2, 4], "score.u.bias": [2], "gate.weight": [1,
4], "gate.bias": [1], "lstm_word.weight": [16, 4], "lstm_word.bias": [16], "lstm_hidden.weight":
[16, 4], "lstm_context.weight": [16, 4], "deep_word.weight": [4, 4], "deep_word.bias": [4],
"deep_state.weight": [4, 8], "deep_state.bias": [4], "output.weight": [6, 4], "output.bias": [6]}
""")
PROGRESS = json.loads("""
{"step": 3, "epoch": 0, "best_epoch": 0, "best_cider": -1.0, "seconds": 0.0, "metrics_bytes": 0,
"unlogged": {}, "wandb_id": null}
""")


def write(path, tensors, **header):
    safetensors.torch.save_file(
        tensors, path, {"show-attend-tell": json.dumps({"format_version": 1, **header})}
    )


@pytest.fixture
def folder(tmp_path, weights):
    config = CONFIG | {"encoder_weights": str(weights)}
    tensors = {
        name: torch.arange(math.prod(shape)).add(n).sin().view(shape)
        for n, (name, shape) in enumerate(SHAPES.items())
    }
    decoder = {f"decoder.{name}": x for name, x in tensors.items()}
    words = ["<pad>", "<start>", "<end>", "<unk>", "a", "b"]
    digest = Encoder("resnet18", 64, str(weights), torch.device("cpu")).digest
    write(
        tmp_path / "model.safetensors",
        decoder | {"seen": torch.tensor([7])},
        kind="model",
        config=config,
        words=words,
        encoder=digest,
    )
    state = {f"objective.{name}": x for name, x in decoder.items()}
    state |= {f"optimizer.0.{name}": torch.ones(4, 512) for name in ("exp_avg", "exp_avg_sq")}
    write(
        tmp_path / "last.safetensors",
        state | {"optimizer.0.step": torch.tensor(3.0)},
        kind="checkpoint",
        progress=PROGRESS,
    )
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "config": config}))
    return tmp_path


def test_a_version_1_model_still_says_the_same(folder):
    features = torch.arange(4 * 512).sin().relu().view(1, 4, 512).numpy()
    (result,) = captioning.load(folder, device="cpu").describe(features, [None], 3, "expected")
    assert (result.text, result.log_prob) == ("a", pytest.approx(-3.42076, abs=1e-4))


def test_a_version_1_checkpoint_still_resumes(folder):
    config, decoder = Run(folder).config(), captioning.load(folder, device="cpu").decoder
    objective = build_objective(decoder, config)
    optimizer = build_optimizer(objective, config)
    assert checkpoint.restore(folder / "last.safetensors", objective, optimizer).step == 3
    assert optimizer.state[decoder.cells.project.weight]["exp_avg"].eq(1).all()

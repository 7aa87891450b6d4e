"""Wrote the runs in released/, under each release's own code. Add a format by running it again:

    PYTHONPATH=path/to/that/release python tests/runs/write_released.py FORMAT

The runs record /tmp/released as the place of their data and weights.
"""

import contextlib
import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torchvision

HERE, PLACE = Path(__file__).with_name("released"), Path("/tmp/released")
RUNS = {  # the first format that has it, the step at which it is stopped, and its settings
    "soft": (1, None, {"attention": "soft", "window": "local-p", "intra": True, "intra_heads": 2}),
    "hard": (1, None, {"attention": "hard"}),
    "soft-stopped": (1, 4, {"attention": "soft", "dropout": 0, "cell_dropout": 0}),
    "paper-stopped": (1, 4, {"attention": "hard", "estimator": "paper", "decoder": "xu"}),
}
ONCE = {  # in one format alone
    "early-stopped-1": (1, 1, {"attention": "soft", "data": "odd.csv"}),
    "tuned-stopped": (2, 4, {"attention": "hard", "init": "soft", "data": "odd.csv"}),
    "tuned-early-stopped": (2, 1, {"attention": "soft", "init": "soft", "data": "odd.csv"}),
    "sentinel": (3, None, {"attention": "soft", "decoder": "xu", "sentinel": True}),
    "tiles": (4, None, {"attention": "hard", "tiles": [0.6], "grid": 2, "blind_start": True}),
    "xu": (5, None, {"attention": "hard", "decoder": "xu", "optimizer": "adamw"}),
    "early-stopped-5": (5, 1, {"attention": "hard", "data": "odd.csv"}),
    "penalty-stopped": (6, 4, {"attention": "soft", "decoder": "xu", "doubly_stochastic": 0.1}),
    "tuned": (6, None, {"attention": "hard", "init": "soft", "data": "odd.csv"}),
}


def write_weights(file):
    """An untrained ResNet-18 that is the same on every machine."""
    random, weights = np.random.RandomState(0), torchvision.models.resnet18().state_dict()
    for name, tensor in weights.items():
        if tensor.ndim > 1 or name == "fc.bias":
            draws = random.randint(-1000, 1001, tuple(tensor.shape), np.int32)
            tensor.copy_(torch.from_numpy(draws / 1000 * (6 / tensor[0].numel()) ** 0.5))
    safetensors.torch.save_file(weights, file)


def write_run(version, folder, stop, settings):
    import captioning
    from captioning.training import loop, pipeline

    def interrupting(config, step, steps):
        if step == stop:
            signal.raise_signal(signal.SIGINT)
        return rate(config, step, steps)

    sys.modules[getattr(pipeline, "finish", pipeline.train).__module__].OVERLAYS = 0
    line = {"encoder": "resnet18", "encoder_weights": str(PLACE / "resnet18.safetensors")}
    line |= {"image_size": 64, "hidden_size": 6, "embedding_size": 6, "epochs": 8, "lr": 0.05}
    line |= {"batch_size": 4, "wandb": "off", "cache": str(PLACE / "cache"), "out": str(folder)}
    line |= {"length_penalty": 2, "patience": 8} | ({"precision": "fp32"} if version > 1 else {})
    line |= {"optimizer": "muon"} if version > 3 else {}
    line |= settings | {"data": str(PLACE / "data" / settings.get("data", "captions.csv"))}
    line |= {"init": str(folder.with_name(line["init"]))} if "init" in line else {}
    if version == 1:
        line.pop("decoder", None)
    rate, loop.learning_rate = loop.learning_rate, interrupting
    with contextlib.suppress(KeyboardInterrupt):
        captioning.train(captioning.Config(**line))
    loop.learning_rate = rate

    gave = {}
    if (folder / "model.safetensors").exists():
        result = captioning.load(folder).caption(PLACE / "data" / "15.png")
        maps = {name: getattr(result, name).tolist() for name in ("attention", "distribution")}
        gave |= {"caption": result.text, "log_prob": result.log_prob, **maps}
    if stop:  # and how it would have gone on
        captioning.resume(finished := shutil.copytree(folder, PLACE / "finished"))
        rows = map(json.loads, (finished / "metrics.jsonl").read_text().splitlines())
        gave["losses"] = [row["loss"] for row in rows if "loss" in row]
        gave["words"] = captioning.load(finished).vocabulary.words
        shutil.rmtree(finished)
    (folder / "gave.json").write_text(json.dumps(gave))
    (folder / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    version = int(sys.argv[1])
    shutil.rmtree(PLACE, ignore_errors=True)
    shutil.copytree(HERE / "data", PLACE / "data")
    write_weights(PLACE / "resnet18.safetensors")
    runs = RUNS | {name: run for name, run in ONCE.items() if run[0] == version}
    for name, (_, stop, settings) in runs.items():
        write_run(version, PLACE / str(version) / name, stop, settings)
    shutil.copytree(PLACE / str(version), HERE / str(version))

"""Kill runs at random moments, and check that each ends as an unbroken run does.

    python -m tests.kills [COUNT]

Each trial starts from an empty cache and a COCO stand-in on loopback, so a kill may fall in the
download, the encoding, training or saving. It takes minutes, and so is not part of `make test`.
"""

import os
import random
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import safetensors.torch
import torch
import torchvision

from captioning import Config
from captioning.encoders import cache
from captioning.system.console import log
from captioning.training.pipeline import train
from tests.coco_server import serving
from tests.support import rows


def start(folder, weights):
    """A forked process, so that its life is the run and not the import of torch."""
    config = Config(
        "hard",
        data="coco-60",
        encoder="resnet18",
        encoder_weights=str(weights),
        image_size=96,
        hidden_size=32,
        epochs=3,
        batch_size=8,
        checkpoint_seconds=0,
        device="cpu",
        wandb="off",
        cache=str(folder / "cache"),
        out=str(folder / "run"),
    )
    process = get_context("fork").Process(target=train, args=[config])
    process.start()
    return process


def phase(folder):
    marks = {
        "run/summary.json": "after the end",
        "run/eval": "testing and drawing",
        "run/last.safetensors": "training",
        "run/config.json": "encoding",
    }
    name = next(
        (name for path, name in marks.items() if (folder / path).exists()), "download and set-up"
    )
    return name + " (saving)" * any(folder.rglob(".partial-*"))


def outcome(folder):
    content = (folder / "run" / "model.safetensors").read_bytes()
    return (
        content,
        rows(folder / "run"),
        (folder / "run" / "eval" / "test-predictions.json").read_bytes(),
    )


def main(count=20):
    torch.set_num_threads(1)
    log.setLevel("WARNING")
    cache.SHARD_IMAGES = 16
    rng, killed, same = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as name, serving(train=70, val=12, delay=0.1) as server:
        os.environ |= {"CAPTIONING_COCO_URL": server.url, "CAPTIONING_METEOR": "0"}
        root, weights = Path(name), Path(name, "weights.safetensors")
        safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), weights)
        began = time.monotonic()
        start(root / "unbroken", weights).join()
        length = time.monotonic() - began
        while killed < count:
            process = start(folder := Path(tempfile.mkdtemp(dir=root)), weights)
            process.join(rng.uniform(0, length))
            process.kill()
            process.join()
            if process.exitcode == 0:  # it had finished
                continue
            when = phase(folder)
            start(folder, weights).join()
            killed += 1
            same += (equal := outcome(folder) == outcome(root / "unbroken"))
            print(f"killed in {when}: {'the same' if equal else 'DIFFERENT'}", flush=True)
    print(f"{same} of {killed} killed runs ended as the unbroken one did")
    return int(same < killed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

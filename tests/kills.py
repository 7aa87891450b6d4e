"""Kill runs at random moments, and check that each ends as an unbroken run does, bit for bit.

    python -m tests.kills [COUNT]

It kills COUNT runs of one rank, and as many of two. Each starts from an empty cache and a COCO
stand-in on loopback, so a kill may fall in the download, the encoding, training or saving. It takes
minutes, and so is not part of `make test`.
"""

import os
import random
import socket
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


def train_as(rank, ranks, port, folder):
    """With the variables that torchrun would set."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ |= {name: str(value) for name, value in place.items()}
    config = Config(
        "hard",
        data="coco-60",
        encoder="resnet18",
        encoder_weights=str(folder.with_name("weights.safetensors")),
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
    train(config)


def run(folder, ranks, seconds=3600):
    """Whether it finished within `seconds`. Forked, so that no time goes on importing torch."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = get_context("fork")
    processes = [fork.Process(target=train_as, args=[n, ranks, port, folder]) for n in range(ranks)]
    for process in processes:
        process.start()
    processes[0].join(seconds)
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
    return processes[0].exitcode == 0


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
    results = ("model.safetensors", "eval/test-predictions.json")
    contents = [(folder / "run" / name).read_bytes() for name in results]
    return contents, rows(folder / "run"), list(folder.rglob(".partial-*"))


def trials(root, ranks, count):
    """Yields whether each killed run, started again, ended as the unbroken one did."""
    rng, began = random.Random(ranks), time.monotonic()
    if not run(unbroken := root / f"unbroken-{ranks}", ranks):
        sys.exit("The unbroken run failed.")
    length = time.monotonic() - began
    while count:
        if run(folder := Path(tempfile.mkdtemp(dir=root)), ranks, rng.uniform(0, length)):
            continue
        when = phase(folder)
        same = run(folder, ranks) and outcome(folder) == outcome(unbroken)
        print(
            f"{ranks} rank(s), killed in {when}: {'the same' if same else 'DIFFERENT'}", flush=True
        )
        count -= 1
        yield same


def main(count=10):
    import timm  # noqa: F401  or most kills would fall in its import

    torch.set_num_threads(1)
    log.setLevel("WARNING")
    cache.SHARD_IMAGES = 16
    with tempfile.TemporaryDirectory() as name, serving(train=70, val=12, delay=0.1) as server:
        os.environ |= {"CAPTIONING_COCO_URL": server.url, "CAPTIONING_METEOR": "0"}
        os.environ |= {"CAPTIONING_CACHE": name, "NO_PROXY": "127.0.0.1"}
        weights = torchvision.models.resnet18().state_dict()
        safetensors.torch.save_file(weights, Path(name, "weights.safetensors"))
        same = [*trials(Path(name), 1, count), *trials(Path(name), 2, count)]
    print(f"{sum(same)} of {len(same)} killed runs ended as the unbroken one did")
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

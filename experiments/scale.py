"""How time and memory grow with the data. Everything is made up on the spot. Linux only."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torchvision

from captioning.data import scenes
from captioning.run import Run
from experiments import workload

READ = """
import sys
from captioning.config import Source
from captioning.data.sources import load_dataset
from captioning.data.text import Vocabulary, tokenize
examples = load_dataset(Source(data=sys.argv[1])).examples
captions = [caption for example in examples for caption in example.captions]
vocabulary = Vocabulary.build(captions, 4, 10_000)
assert len([vocabulary.encode(tokenize(caption), 20) for caption in captions]) == 600_000
"""


def watch(*arguments: object) -> tuple[float, float]:
    """Run Python. Returns its seconds, and its peak private memory in MB."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.02)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return time.perf_counter() - start, peak / 1e3


def annotations(folder: Path) -> None:
    rng = np.random.default_rng(0)
    lengths = workload.lengths(rng, (600_000,))
    words = np.split(workload.word_ids(rng, lengths.sum()).astype(int), lengths.cumsum()[:-1])
    content = {
        "images": [{"id": n, "file_name": f"{n:012}.jpg"} for n in range(120_000)],
        "annotations": [
            {"id": n, "image_id": n // 5, "caption": " ".join(f"W{w}" for w in ids.tolist()) + "."}
            for n, ids in enumerate(words)
        ],
    }
    (file := folder / "captions.json").write_text(json.dumps(content))
    seconds, memory = watch("-c", READ, file)
    print(
        f"120,000 images and 600,000 captions read and tokenised: {seconds:.0f} s, {memory:.0f} MB"
    )


def epochs(folder: Path, fewer: int = 320) -> None:
    """Each run encodes its images, trains and tests. The pictures are small, to keep it short."""
    scenes.write(folder / "data", {"train": 10 * fewer, "val": 16, "test": 16})
    weights = folder / "weights.safetensors"
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), weights)
    found = []
    for count in (fewer, 10 * fewer):
        settings = {"data": folder / "data", "train-images": count, "epochs": 1, "wandb": "off"}
        settings |= {"encoder": "resnet18", "encoder-weights": weights, "image-size": 64}
        settings |= {
            "hidden-size": 128,
            "cache": folder / f"cache{count}",
            "out": folder / str(count),
        }
        _, memory = watch(
            "-m", "captioning", "train", "soft", *(f"--{k}={v}" for k, v in settings.items())
        )
        found.append((seconds := Run(folder / str(count)).summary()["seconds"], memory))
        print(f"{count:,} images: {seconds:.1f} s an epoch, {memory:.0f} MB private at the peak")
    print(
        "Ten times the images: {:.1f}x the time, {:.2f}x the memory".format(
            *np.divide(found[1], found[0])
        )
    )


if __name__ == "__main__":
    for study in (annotations, epochs):
        with tempfile.TemporaryDirectory() as name:
            study(Path(name))

"""How time and memory grow with the data. Linux only."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import workload
from captioning.cli.train import config_from
from captioning.data.sources import load_dataset
from captioning.runs.folder import Run

READ = """
import sys
from captioning.config.settings import Source
from captioning.data.sources import load_dataset
from captioning.data.tokenizers import tokenize
from captioning.data.vocabulary import Vocabulary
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


def epochs(folder: Path, flags: list[str]) -> None:
    """One epoch on a tenth of the training images, and on all. The model is small, and the same."""
    config = config_from(flags)
    whole = config.train_images or len(load_dataset(config).split("train"))
    small = "--epochs 1 --hidden-size 128 --captions-per-image 2 --max-vocabulary 400 --wandb off"
    found = []
    for count in (whole // 10, whole // 10 * 10):
        run = Run(folder / str(count))
        own = (*flags, "--batch-size", 16, "--train-images", count, "--out", run.folder)
        _, memory = watch("-m", "captioning", "train", "soft", *small.split(), *own)
        found.append((seconds := run.summary()["seconds"], memory))
        print(f"{count:,} images: {seconds:.1f} s an epoch, {memory:.0f} MB private at the peak")
    longer, larger = np.divide(found[1], found[0])
    print(f"Ten times the images: {longer:.1f}x the time, {larger:.2f}x the memory")


def main(flags: list[str]) -> None:
    """Train at two sizes, with `flags` for `captioning train`; then read a file of COCO's size."""
    os.environ["CAPTIONING_METEOR"] = "0"
    with tempfile.TemporaryDirectory() as name:
        epochs(Path(name), flags)
        annotations(Path(name))


if __name__ == "__main__":
    main(sys.argv[1:])

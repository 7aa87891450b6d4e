"""A split for choosing settings, which leaves a data set's test images alone.

    python -m experiments.held_out path/to/coco-sample runs/held-out

600 of the training images become the test split of a new data set, and the real one is dropped.
"""

import os
import sys
from pathlib import Path

import tyro

from captioning.cli import guarded
from captioning.config.settings import Source
from captioning.data.dataset import shuffled
from captioning.data.sources import load_dataset
from captioning.system import files


def main(data: str, out: Path, /, images: int = 600) -> None:
    """Write `data` again into the folder `out`, with `images` training images as its test split."""
    dataset = load_dataset(Source(data=data))
    home = dataset.origin if dataset.origin.is_dir() else dataset.origin.parent
    train = shuffled(dataset.split("train"), "held out")
    splits = {"train": train[images:], "val": dataset.split("val"), "test": train[:images]}
    entries = [
        {
            "cocoid": example.id,
            "filepath": "photos",
            "filename": os.path.relpath(example.path, home),
            "split": split,
            "sentences": [{"raw": caption} for caption in example.captions],
        }
        for split, examples in splits.items()
        for example in examples
        if example.path
    ]
    files.write_json(out / "dataset_held_out.json", {"images": entries}, indent=None)
    if not (link := out / "photos").exists():
        link.symlink_to(home, target_is_directory=True)
    for boxes, _ in dataset.instances[:1]:
        files.write_text(out / "annotations" / "instances_photos.json", files.read_text(boxes))


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

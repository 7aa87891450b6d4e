"""Makes a copy of a data set for choosing settings without using its test images.

A sixth of the training images become the copy's test split, and the real test split is dropped.
"""

import os
from pathlib import Path

from captioning.config.settings import Source
from captioning.data.dataset import shuffled
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.system import files


def write(data: str, out: Path) -> str:
    """Writes the copy into the folder `out`, with a link to the photographs. Returns its path."""
    source = Source(data=data)
    dataset = load_dataset(source)
    train = shuffled([p.example for p in usable_photos(dataset, ["train"], source)], "held out")
    val, held = [p.example for p in usable_photos(dataset, ["val"], source)], len(train) // 6
    home = os.path.commonpath([example.path.parent for example in train + val if example.path])
    entries = [
        {
            "cocoid": example.id,
            "filepath": "photos",
            "filename": os.path.relpath(example.path, home),
            "split": split,
            "sentences": [{"raw": caption} for caption in example.captions],
        }
        for split, examples in {"train": train[held:], "val": val, "test": train[:held]}.items()
        for example in examples
        if example.path
    ]
    files.write_json(out / "dataset_held_out.json", {"images": entries}, indent=None)
    link = out / "photos"
    link.unlink(missing_ok=True)
    link.symlink_to(home, target_is_directory=True)
    for boxes, _ in dataset.instances[:1]:
        files.write_text(out / "annotations" / "instances_photos.json", files.read_text(boxes))
    return str(out.absolute())

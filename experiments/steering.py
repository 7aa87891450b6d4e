"""What a caption names when it is steered to one object's box, and when it is not.

The picture has several kinds of object that each fill a 64th of it. One that is not a person is
drawn at random, and the region is the box of the largest of its kind.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import captioning
from captioning.cli import guarded
from captioning.config.settings import Source
from captioning.data.dataset import ImageId
from captioning.data.sources import load_dataset
from captioning.encoders.tiles import Box, areas
from captioning.evaluation.grounding import Boxes
from captioning.evaluation.statistics import over_images
from captioning.runs.models import DEMOS, labels
from captioning.system import files
from captioning.system.console import progress

RESULTS = Path(__file__).with_name("results") / "steering.json"
SMALLEST = 1 / 64


def targets(boxes: Boxes) -> dict[ImageId, tuple[str, Box]]:
    rng, chosen = random.Random(0), {}
    for image in sorted(boxes.objects, key=str):
        largest = {k: own[areas(np.array(own)).argmax()] for k, own in boxes.objects[image].items()}
        kinds = [kind for kind in sorted(largest) if areas(np.array(largest[kind])) >= SMALLEST]
        if len(kinds) >= 2:
            kind = rng.choice([kind for kind in kinds if kind != "person"])
            chosen[image] = kind, tuple(np.clip(largest[kind], 0, 1).tolist())
    return chosen


def main(data: str, models: tuple[str, ...] = DEMOS, limit: int = 200, out: Path = RESULTS) -> None:
    """Steer `models` on at most `limit` validation images of `data`, which must have boxes."""
    dataset = load_dataset(Source(data=data))
    paths = {example.id: example.path for example in dataset.split("val") if example.path}
    boxes = Boxes(dataset.instances, paths)
    chosen = list(targets(boxes).items())[:limit]
    loaded = dict(zip(labels(list(models)), map(captioning.load, models), strict=True))
    rows: dict[tuple[str, str], list[tuple[bool, ...]]] = defaultdict(list)
    for image, (kind, box) in progress(chosen, "Steering", "image"):
        encoded: dict[Any, np.ndarray] = {}  # models may share an encoder, and ways their pixels
        for name, model in loaded.items():
            for way, region in (("not steered", None), ("steered", box)):
                pixels = model.pixels(paths[image], region)[None]
                if (key := (model.encoder.identity, pixels.tobytes())) not in encoded:
                    encoded[key] = model.encoder.encode(pixels, fill_batches=False)
                request = model.request(None, region, None)
                (caption,) = model.describe(encoded[key], [paths[image]], request)
                named = [mention.category for mention in boxes.names.find(caption.words)]
                twice = len(set(named)) < len(named)
                rows[name, way].append((named[:1] == [kind], kind in named, twice))
    found: dict[str, Any] = {name: {} for name in loaded}
    for (name, way), hits in rows.items():
        shares = (over_images(100.0 * x, np.arange(len(x))) for x in np.array(hits).T)
        found[name][way] = dict(zip(("first", "at_all", "twice"), shares, strict=True))
    result = {"data": Path(data).name, "split": "val", "images": len(chosen), "models": found}
    files.write_json(out, result)
    print(json.dumps(result))


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

"""Does a caption name an object more often when the model is steered to that object's box?

It uses photographs with at least two kinds of object that each fill a 64th of the picture. One
kind other than "person" is drawn at random, and the model is steered to its largest instance.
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
from captioning.runs.models import labels
from captioning.system import files
from captioning.system.console import log, progress
from experiments.published import result_file

MODELS, LIMIT = ("demo-soft",), 200  # of the committed result
SMALLEST = 1 / 64


def targets(boxes: Boxes) -> dict[ImageId, tuple[str, Box]]:
    """Returns the kind of object to steer to, and its box, for each suitable image."""
    rng, chosen = random.Random(0), {}
    for image in sorted(boxes.objects, key=str):
        largest = {k: own[areas(np.array(own)).argmax()] for k, own in boxes.objects[image].items()}
        kinds = [kind for kind in sorted(largest) if areas(np.array(largest[kind])) >= SMALLEST]
        if len(kinds) >= 2:
            kind = rng.choice([kind for kind in kinds if kind != "person"])
            chosen[image] = kind, tuple(np.clip(largest[kind], 0, 1).tolist())
    return chosen


def main(
    data: str, models: tuple[str, ...] = MODELS, limit: int = LIMIT, out: Path | None = None
) -> None:
    """Measures how often steering makes a caption name the object that it was steered to.

    Args:
        data: A data set with boxes, such as coco-wide.
        models: Run folders, model files or demo models.
        limit: Use at most this many validation images.
        out: The JSON file to write. By default it is runs/steering.json, or the committed
            result if --data coco-wide is the only flag.
    """
    out = result_file("steering.json", out, (data, models, limit) == ("coco-wide", MODELS, LIMIT))
    dataset = load_dataset(Source(data=data))
    paths = {example.id: example.path for example in dataset.split("val") if example.path}
    boxes = Boxes(dataset.instances, paths)
    chosen = list(targets(boxes).items())[:limit]
    loaded = dict(zip(labels(list(models)), map(captioning.load, models), strict=True))
    rows: dict[tuple[str, str], list[tuple[bool, ...]]] = defaultdict(list)
    for image, (kind, box) in progress(chosen, "Steering", "image"):
        for name, model in loaded.items():
            for way, region in (("not steered", None), ("steered", box)):
                caption = model.caption(paths[image], region=region)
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
    log.info("Saved to %s.", out)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

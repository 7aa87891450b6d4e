"""How often a caption that is steered to one object's box names that object first.

The object is drawn at random from a picture that has several kinds. On photographs it is the
largest of its kind, and fills at least one cell.
"""

import math
import random
import sys
from typing import Literal

import numpy as np
import tyro

import captioning
from captioning.cli import guarded
from captioning.config.options import Source
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.encoders.cache import FeatureCache
from captioning.evaluation.grounding import Box, Boxes
from captioning.inference.request import Request, Steering
from captioning.system import files


def area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def main(name: str, /, data: str = "scenes", split: Literal["val", "test"] = "val") -> None:
    """Steer the model `name` on a `split` of `data`, which must have boxes."""
    model, dataset = captioning.load(name), load_dataset(Source(data=data))
    cache = FeatureCache(files.cache_folder(), model.encoder)
    photos = usable_photos(dataset, [split], cache)
    cache.fill({photo.key: photo.path for photo in photos})
    boxes = Boxes(dataset.instances, [photo.example.id for photo in photos])
    cell, rng, rows = 1 / math.prod(model.encoder.shape[:2]), random.Random(0), []
    for photo in photos:
        there = boxes.objects.get(photo.example.id, {})
        largest = {kind: max(own, key=area) for kind, own in sorted(there.items())}
        if len(kinds := [kind for kind in largest if area(largest[kind]) >= cell]) < 2:
            continue
        kind, row = rng.choice(kinds), []
        for region in (largest[kind], None):
            request = Request(
                *model.decoding(None, None), steering=Steering(region=region), brief=True
            )
            (result,) = model.describe(cache.read([photo.key]), [photo.path], request)
            named = [mention.category for mention in boxes.names.find(result.words)]
            row += [named[:1] == [kind], kind in named]
        rows.append(row)
    print(
        f"{len(rows)} images. Steered: first {{:.1%}}, anywhere {{:.1%}}.".format(*np.mean(rows, 0))
    )
    print("Not steered: first {2:.1%}, anywhere {3:.1%}.".format(*np.mean(rows, 0)))


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

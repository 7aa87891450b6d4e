"""How often a caption that is steered to one object's box names that object first.

The picture has several kinds of object that each fill a 64th of it. One that is not a person is
drawn at random, and the region is the box of the largest of its kind. `region` is what
`Captioner.caption` does; the other ways are there to compare with it.
"""

import json
import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro

import captioning
from captioning.cli import guarded
from captioning.config.settings import Source
from captioning.data.dataset import ImageId
from captioning.data.images import load_image, load_pixels
from captioning.data.sources import load_dataset
from captioning.encoders.tiles import Box, areas
from captioning.evaluation.grounding import Boxes
from captioning.evaluation.statistics import over_images
from captioning.inference.request import Steering
from captioning.model.attention.readouts import find_readout
from captioning.model.generate import beam_search
from captioning.system.process import in_chunks, prefetch

SMALLEST = 1 / 64
WAYS = {"not steered": False, "region": True, "cells alone": True, "crop": False}  # hides cells?


def targets(boxes: Boxes) -> dict[ImageId, tuple[str, Box]]:
    rng, chosen = random.Random(0), {}
    for image in sorted(boxes.objects, key=str):
        largest = {k: own[areas(np.array(own)).argmax()] for k, own in boxes.objects[image].items()}
        kinds = [kind for kind in sorted(largest) if areas(np.array(largest[kind])) >= SMALLEST]
        if len(kinds) >= 2:
            kind = rng.choice([kind for kind in kinds if kind != "person"])
            chosen[image] = kind, tuple(np.clip(largest[kind], 0, 1).tolist())
    return chosen


def pictures(model: captioning.Captioner, path: Path, region: Box) -> list[np.ndarray]:
    """What the encoder is shown, in each of the `WAYS`."""
    whole, photo = model.pixels(path), load_image(path, 2 * model.encoder.size)
    crop = photo.crop(tuple(np.multiply(region, photo.size * 2)))
    return [whole, model.pixels(path, region), whole, load_pixels(crop, model.encoder.size)]


def captions(
    model: captioning.Captioner, grids: np.ndarray, regions: Sequence[Box] | None
) -> list[list[str]]:
    """A batch, in which each picture has a region of its own."""
    settings, encoder = model.settings, model.encoder
    features = torch.from_numpy(grids).to(encoder.device)
    masks = [Steering(region=region).visible(encoder.boxes) for region in regions or ()]
    visible = torch.stack([mask for mask in masks if mask is not None]) if masks else None
    with model.running():
        found = beam_search(
            *(model.decoder, features, find_readout(settings.readout), settings.beam),
            *(settings.max_words, settings.length_penalty, settings.no_repeat),
            visible=visible,
        )
    return [model.vocabulary.decode(tokens) for tokens in found.trace.tokens[:, 0].tolist()]


def measure(name: str, data: str, split: str, limit: int | None) -> dict[str, object]:
    model, dataset = captioning.load(name), load_dataset(Source(data=data))
    paths = {example.id: example.path for example in dataset.split(split) if example.path}
    boxes = Boxes(dataset.instances, paths)
    chosen, rows = list(targets(boxes).items())[:limit], defaultdict(list)
    for chunk in in_chunks(chosen, 128):
        kinds, regions = zip(*(target for _, target in chunk), strict=True)
        shown = np.stack(
            list(prefetch(lambda x: pictures(model, paths[x[0]], x[1][1]), chunk, 4)), 1
        )
        whole = model.encoder.encode(shown[0])
        for (way, hides), pixels in zip(WAYS.items(), shown, strict=True):
            grids = whole if np.array_equal(pixels, shown[0]) else model.encoder.encode(pixels)
            written = captions(model, grids, regions if hides else None)
            for kind, words in zip(kinds, written, strict=True):
                named = [mention.category for mention in boxes.names.find(words)]
                rows[way].append((named[:1] == [kind], kind in named))
    result: dict[str, object] = {"split": split, "images": len(chosen)}
    for way, hits in rows.items():
        first, at_all = (over_images(100.0 * x, np.arange(len(x))) for x in np.array(hits).T)
        result[way] = {"first": first, "at_all": at_all}
    return result


def main(
    name: str,
    /,
    data: str = "scenes",
    split: Literal["val", "test"] = "val",
    limit: int | None = None,
) -> None:
    """Steer the model `name` on at most `limit` images of `data`, which must have boxes."""
    print(json.dumps(measure(name, data, split, limit)))


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

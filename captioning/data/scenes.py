"""Drawn scenes: two or three coloured shapes, with captions and known boxes.

Any colour goes with any shape, and the captions name the objects in their order from left to
right. A model must therefore tie each colour to its shape and its place, which is hard to do
from the mean of the cells.
"""

import itertools
import math
import random
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from PIL import Image, ImageDraw

from captioning.system import files
from captioning.system.console import progress

VERSION = 1  # raise this whenever the pictures or the captions change
SIDE = 224
SPLITS = {"train": 1500, "val": 200, "test": 300}
COLOURS = {  # saturated, since the last layer of a ResNet confuses muted colours
    "red": (255, 0, 0),
    "green": (0, 200, 0),
    "blue": (0, 60, 255),
    "yellow": (255, 235, 0),
    "purple": (200, 0, 255),
    "white": (255, 255, 255),
}


def _ring(radii: list[float]) -> list[tuple[float, float]]:
    """Returns the corners of a polygon, at equal angles and at these distances from the centre."""
    angles = (2 * math.pi * corner / len(radii) for corner in range(len(radii)))
    return [(r * math.sin(a), -r * math.cos(a)) for r, a in zip(radii, angles, strict=True)]


_ARM = ((-0.3, -1.0), (0.3, -1.0), (0.3, -0.3))
SHAPES: dict[str, list[tuple[float, float]]] = {  # outlines within -1..1
    "circle": _ring([1] * 60),
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "star": [(1.05 * x, 1.105 * y + 0.105) for x, y in _ring([1, 0.45] * 5)],
    "cross": [
        (c * x - s * y, s * x + c * y)
        for c, s in ((1, 0), (0, 1), (-1, 0), (0, -1))
        for x, y in _ARM
    ],
}
WORDINGS = {
    2: (
        "a {0} and a {1}",
        "there is a {0} and a {1}",
        "a picture of a {0} and a {1}",
        "a {0} to the left of a {1}",
        "a {0} followed by a {1}",
    ),
    3: (
        "a {0}, a {1} and a {2}",
        "there is a {0}, a {1} and a {2}",
        "a picture of a {0}, a {1} and a {2}",
        "a {0} to the left of a {1} and a {2}",
        "a {0} followed by a {1} and a {2}",
    ),
}


class Thing(NamedTuple):
    """One object of a scene. `x` and `y` are its top left corner, in pixels."""

    colour: str
    shape: str
    x: int
    y: int
    size: int


def compose(rng: random.Random) -> list[Thing]:
    """Returns a random scene's objects from left to right. None overlap or share a colour or shape.

    Their left edges are well apart, so that their order is never in doubt.
    """
    count = rng.choice((2, 3))
    while True:
        sizes = [rng.randint(64, 84) for _ in range(count)]
        boxes = sorted((rng.randint(0, SIDE - s), rng.randint(0, SIDE - s), s) for s in sizes)
        if all(
            x2 - x1 >= 48 and (x2 > x1 + s1 + 4 or y2 > y1 + s1 + 4 or y1 > y2 + s2 + 4)
            for (x1, y1, s1), (x2, y2, s2) in itertools.combinations(boxes, 2)
        ):
            looks = rng.sample(list(COLOURS), count), rng.sample(list(SHAPES), count)
            return [Thing(c, s, *box) for c, s, box in zip(*looks, boxes, strict=True)]


def draw_scene(things: list[Thing], grey: int) -> Image.Image:
    """Draws the objects on a background of this level of grey."""
    picture = Image.new("RGB", (2 * SIDE, 2 * SIDE), (grey, grey, grey))  # halved, to smooth edges
    pen = ImageDraw.Draw(picture)
    for colour, shape, x, y, size in things:
        outline = [(2 * x + (u + 1) * size, 2 * y + (v + 1) * size) for u, v in SHAPES[shape]]
        pen.polygon(outline, fill=COLOURS[colour])
    return picture.reduce(2)


def write_scenes(folder: Path, splits: dict[str, int]) -> None:
    """Draws a data set in `folder`, with captions in Karpathy's layout and boxes in COCO's."""
    (folder / "scenes").mkdir(parents=True, exist_ok=True)
    categories = {f"{c} {s}": n for n, (c, s) in enumerate(itertools.product(COLOURS, SHAPES), 1)}
    images, boxes = [], []
    assigned = [split for split, count in splits.items() for _ in range(count)]
    for number, split in enumerate(progress(assigned, "Drawing scenes", "image")):
        rng = random.Random(number)
        things = compose(rng)
        names = [f"{thing.colour} {thing.shape}" for thing in things]
        file = f"{number:04}.png"
        draw_scene(things, rng.randint(115, 135)).save(folder / "scenes" / file, compress_level=1)
        sentences = [{"raw": wording.format(*names)} for wording in WORDINGS[len(things)]]
        entry = {"imgid": number, "filepath": "scenes", "filename": file, "split": split}
        images.append(entry | {"sentences": sentences})
        for name, (_, _, x, y, size) in zip(names, things, strict=True):
            box = [x, y, size, size]
            boxes.append({"image_id": number, "category_id": categories[name], "bbox": box})
    instances = {
        "images": [{"id": n, "width": SIDE, "height": SIDE} for n in range(len(images))],
        "annotations": [{"id": n, **box} for n, box in enumerate(boxes)],
        "categories": [{"id": n, "name": name} for name, n in categories.items()],
    }
    files.write_json(folder / "annotations" / "instances_scenes.json", instances, indent=None)
    files.write_json(folder / "dataset_scenes.json", {"images": images}, indent=None)


def ensure(cache: Path) -> Path:
    """Returns the folder of the built-in scenes, and draws them first if they are not there."""
    folder = cache / f"scenes-v{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / "dataset_scenes.json").exists():  # written last
            write_scenes(folder, SPLITS)
    return folder

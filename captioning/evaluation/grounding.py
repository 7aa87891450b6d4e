"""Whether attention is on the object that a word names, and whether it moves with the words."""

import contextlib
import io
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO

from captioning.data.dataset import BoxFile, ImageId
from captioning.encoders.tiles import Box, grid_boxes
from captioning.evaluation.metrics import Words
from captioning.evaluation.object_words import ObjectWords
from captioning.system import files
from captioning.system.errors import CaptioningError

FINE = 15  # points a side in each cell, at which boxes are sampled; odd, so one is the centre


class Attended(NamedTuple):
    image: ImageId
    words: Words
    maps: np.ndarray  # (words, rows, columns), the attention's distribution before each word
    cells: np.ndarray | None = None  # (rows, columns, 4), their boxes; else an even grid's


class Boxes:
    """The boxes of some images, by category."""

    def __init__(self, sources: Iterable[BoxFile], images: Iterable[ImageId]) -> None:
        self.objects: dict[ImageId, dict[str, list[Box]]] = {}
        self.categories: set[str] = set()
        wanted = set(images)
        for path, prefix in sorted(sources, key=lambda source: source.path.stat().st_size):
            if wanted - self.objects.keys():  # this usually spares the huge training file
                try:
                    self._read(path, prefix, wanted)
                except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
                    raise CaptioningError(
                        f"{path} is not in COCO's instances format ({error!r})."
                    ) from error
        self.names = ObjectWords(self.categories)

    def _read(self, path: Path, prefix: str, wanted: set[ImageId]) -> None:
        coco = COCO()
        coco.dataset = files.read_json(path)
        with contextlib.redirect_stdout(io.StringIO()):
            coco.createIndex()
        self.categories |= {category["name"] for category in coco.cats.values()}
        ids = {f"{prefix}{image}" if prefix else image: image for image in coco.imgs}
        for ours in wanted & ids.keys():
            image = ids[ours]
            width, height = coco.imgs[image]["width"], coco.imgs[image]["height"]
            boxes = defaultdict(list)
            for annotation in coco.imgToAnns[image]:
                x, y, w, h = annotation["bbox"]
                box = (x / width, y / height, (x + w) / width, (y + h) / height)
                boxes[coco.cats[annotation["category_id"]]["name"]].append(box)
            self.objects[ours] = dict(boxes)

    def count(self, image: ImageId) -> int:
        return sum(map(len, self.objects[image].values()))


def object_words(sources: Sequence[BoxFile], images: Iterable[ImageId]) -> ObjectWords:
    """The names of the kinds of object that the data has boxes for, or else of COCO's 80."""
    if sources:
        return Boxes(sources, images).names
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights as Detector

    return ObjectWords(set(Detector.COCO_V1.meta["categories"]) - {"__background__", "N/A"})


def given_looking(maps: np.ndarray) -> np.ndarray:
    """Maps (..., rows, columns) that each sum to 1, without a sentinel's share."""
    return maps / maps.sum((-2, -1), keepdims=True).clip(min=1e-30)


def grounding(boxes: Boxes, captions: Iterable[Attended]) -> dict[str, Any]:
    """Means over the words that name an object which is there.

    People are left out: they fill so much of most photographs that any map would hit them.
    """
    rows = []
    for image, words, maps, cells in captions:
        height, width = maps.shape[1:]
        for position, category in boxes.names.find(words):
            if category != "person" and (own := boxes.objects.get(image, {}).get(category)):
                share, centre_inside = cover(own, height, width, cells)
                alpha = given_looking(maps[position])
                peak = centre_inside[alpha == alpha.max()].mean()  # ties share the credit
                centre = centre_inside[height // 2, width // 2]
                rows.append(((alpha * share).sum(), peak, share.mean(), centre))
    means = np.mean(rows, axis=0).tolist() if rows else [None] * 4
    return {
        "words": len(rows),
        **dict(zip(("mass", "peak", "uniform", "centre"), means, strict=True)),
    }


def hallucination(
    boxes: Boxes,
    images: Sequence[ImageId],
    captions: Sequence[Words],
    references: Sequence[Sequence[Words]],
) -> dict[str, float]:
    """CHAIR (Rohrbach et al. 2018), x100, and the share of captions that get all objects right.

    An object is there if it has a box or a reference names it.
    """
    mentions = invented = faulty = exact = 0
    for image, words, others in zip(images, captions, references, strict=True):
        boxed = set(boxes.objects[image])
        there = boxed | {
            mention.category for other in others for mention in boxes.names.find(other)
        }
        named = [mention.category for mention in boxes.names.find(words)]
        mentions += len(named)
        invented += sum(category not in there for category in named)
        faulty += not there.issuperset(named)
        exact += set(named) == boxed and len(named) == len(boxed)
    return {
        "chair_i": 100 * invented / max(mentions, 1),
        "chair_s": 100 * faulty / len(images),
        "objects_right": 100 * exact / len(images),
    }


def cover(
    boxes: Sequence[Box], rows: int, columns: int, cells: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, the share of it inside any of `boxes`, and whether its centre is.

    `cells` (rows, columns, 4) are the cells' own boxes, which may overlap; else an even grid's.
    """
    cells = grid_boxes(rows, columns) if cells is None else cells
    along = (np.arange(FINE) + 0.5) / FINE
    x, y = (cells[..., n, None] * (1 - along) + cells[..., n + 2, None] * along for n in (0, 1))
    x, y = x[..., None, :], y[..., None]
    inside = np.zeros((rows, columns, FINE, FINE), bool)
    for left, top, right, bottom in boxes:
        inside |= ((top <= y) & (y <= bottom)) & ((left <= x) & (x <= right))
    return inside.mean((2, 3)), inside[..., FINE // 2, FINE // 2]


TIE = 1e-6  # masses this close differ by rounding alone


def movement(captions: Sequence[np.ndarray]) -> dict[str, float]:
    """From what each word read, (words, rows, columns). A mixture counts as its heaviest cell.

    Returns the mean number of different cells in a caption, and the share, x100, with only one.
    """
    counts = np.array([len({weights.argmax() for weights in maps}) for maps in captions])
    return {"cells_read": float(counts.mean()), "one_cell": float(100 * (counts == 1).mean())}


def swap_test(boxes: Boxes, captions: Iterable[Attended]) -> dict[str, Any]:
    """How often two objects of one caption are better served by their own maps than swapped.

    With maps A and B and boxes a and b: is ``A.a + B.b > A.b + B.a``? A tie counts a half, so a
    map that never moves scores 0.5. A kind of object counts once, at its first mention.
    """
    margins = []
    for image, words, maps, cells in captions:
        there = boxes.objects.get(image, {})
        named: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for position, category in boxes.names.find(words):
            if category in there and category not in named:
                share = cover(there[category], maps.shape[1], maps.shape[2], cells)[0]
                named[category] = given_looking(maps[position]), share
        for (first_map, first_box), (second_map, second_box) in itertools.combinations(
            named.values(), 2
        ):
            margins.append(((first_map - second_map) * (first_box - second_box)).sum())
    outcomes = [0.5 if abs(margin) < TIE else float(margin > 0) for margin in margins]
    return {"pairs": len(outcomes), "swap": float(np.mean(outcomes)) if outcomes else None}

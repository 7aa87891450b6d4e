"""Whether attention is on the object that a word names, and whether it moves with the words."""

import contextlib
import io
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO

from captioning.data.dataset import BoxFile, ImageId
from captioning.encoders.tiles import Box
from captioning.evaluation.metrics import Words, summarise
from captioning.evaluation.object_words import ObjectWords
from captioning.system import files
from captioning.system.errors import CaptioningError

FINE = 15  # a cell is sampled on a grid of this side, which is odd so as to include the centre
TIE = 1e-6  # masses this close differ by rounding alone
MAX_OBJECTS = 3  # if no picture has more objects, as in scenes, scores are also given by count


class Attended(NamedTuple):
    """One caption of an image, with the attention before each of its words."""

    image: ImageId
    words: Words
    maps: np.ndarray  # (words, rows, columns), the attention's distribution before each word
    cells: np.ndarray  # (rows, columns, 4), their boxes


class BoxedWord(NamedTuple):
    """A word that names an object which is in the picture. The arrays are (rows, columns)."""

    position: int
    category: str
    alpha: np.ndarray
    share: np.ndarray  # the share of each cell that is inside the object's boxes
    centre_inside: np.ndarray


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

    def words_in(self, caption: Attended) -> Iterator[BoxedWord]:
        """Yields each word of `caption` that names an object with a box in its image."""
        for position, category in self.names.find(caption.words):
            own = self.objects.get(caption.image, {}).get(category)
            if own:
                alpha = without_sentinel(caption.maps[position])
                yield BoxedWord(position, category, alpha, *cover(own, caption.cells))


def without_sentinel(maps: np.ndarray) -> np.ndarray:
    """Renormalises maps (..., rows, columns) to sum to 1, as a sentinel takes part of the mass."""
    return maps / maps.sum((-2, -1), keepdims=True).clip(min=1e-30)


def cover(boxes: Sequence[Box], cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of each cell (rows, columns, 4) inside any box, and whether its centre is."""
    along = (np.arange(FINE) + 0.5) / FINE
    x, y = (cells[..., n, None] * (1 - along) + cells[..., n + 2, None] * along for n in (0, 1))
    x, y = x[..., None, :], y[..., None]
    inside = np.zeros((*cells.shape[:2], FINE, FINE), bool)
    for left, top, right, bottom in boxes:
        inside |= ((top <= y) & (y <= bottom)) & ((left <= x) & (x <= right))
    return inside.mean((2, 3)), inside[..., FINE // 2, FINE // 2]


def grounding(boxes: Boxes, captions: Iterable[Attended]) -> dict[str, Any]:
    """The attention's mean mass and peak inside the boxes of the objects that words name.

    People are left out: they fill so much of most photographs that any map would hit them.
    """
    rows = []
    for _, category, alpha, share, inside in itertools.chain(*map(boxes.words_in, captions)):
        if category != "person":
            peak = inside[alpha == alpha.max()].mean()  # ties share the credit
            centre = inside[inside.shape[0] // 2, inside.shape[1] // 2]
            rows.append(((alpha * share).sum(), peak, share.mean(), centre))
    mass, peak, uniform, centre = np.mean(rows, axis=0).tolist() if rows else [None] * 4
    return {"words": len(rows), "mass": mass, "peak": peak, "uniform": uniform, "centre": centre}


def swap_test(boxes: Boxes, captions: Iterable[Attended]) -> dict[str, Any]:
    """How often two objects of one caption are better served by their own maps than swapped.

    With maps A and B and boxes a and b: is ``A.a + B.b > A.b + B.a``? A tie counts a half, so a
    map that never moves scores 0.5. A kind of object counts once, at its first mention.
    """
    outcomes = []
    for caption in captions:
        firsts: dict[str, BoxedWord] = {}
        for word in boxes.words_in(caption):
            firsts.setdefault(word.category, word)
        for a, b in itertools.combinations(firsts.values(), 2):
            margin = ((a.alpha - b.alpha) * (a.share - b.share)).sum()
            outcomes.append(0.5 if abs(margin) < TIE else float(margin > 0))
    return {"pairs": len(outcomes), "swap": float(np.mean(outcomes)) if outcomes else None}


def hallucination(
    boxes: Boxes, captions: Sequence[Attended], references: Sequence[Sequence[Words]]
) -> dict[str, float]:
    """CHAIR (Rohrbach et al. 2018), x100, and the share of captions that get all objects right.

    An object is there if it has a box or a reference names it.
    """
    mentions = invented = faulty = exact = 0
    for caption, others in zip(captions, references, strict=True):
        boxed = set(boxes.objects[caption.image])
        there = boxed | {found.category for other in others for found in boxes.names.find(other)}
        named = [found.category for found in boxes.names.find(caption.words)]
        mentions += len(named)
        invented += sum(category not in there for category in named)
        faulty += not there.issuperset(named)
        exact += sorted(named) == sorted(boxed)
    return {
        "chair_i": 100 * invented / max(mentions, 1),
        "chair_s": 100 * faulty / len(captions),
        "objects_right": 100 * exact / len(captions),
    }


def against_boxes(
    boxes: Boxes,
    written: Sequence[Attended],
    led: Sequence[Attended],
    references: Sequence[Sequence[Words]],
    tallies: np.ndarray,
) -> dict[str, Any]:
    """Grounding, the swap test and CHAIR, for the images that have boxes.

    `written` are the model's own captions, and `led` are the teacher-forced references.
    """

    def measure(rows: list[int]) -> dict[str, Any]:
        own, images = [written[row] for row in rows], {written[row].image for row in rows}
        kinds = {"generated": own, "references": [c for c in led if c.image in images]}
        return hallucination(boxes, own, [references[row] for row in rows]) | {
            "grounding": {k: grounding(boxes, c) | swap_test(boxes, c) for k, c in kinds.items()}
        }

    counts = {n: boxes.count(c.image) for n, c in enumerate(written) if c.image in boxes.objects}
    if not counts:
        return {}
    result = measure(list(counts))
    if max(counts.values()) > MAX_OBJECTS:
        del result["objects_right"]  # nobody names every object in a photograph
        return result
    groups = {n: [row for row in counts if counts[row] == n] for n in sorted(set(counts.values()))}
    result["by_objects"] = {
        str(n): {"images": len(rows), **summarise(tallies[rows]), **measure(rows)}
        for n, rows in groups.items()
    }
    return result


def movement(captions: Sequence[np.ndarray]) -> dict[str, float]:
    """Measures how much the attention moves, from maps (words, rows, columns) for each caption.

    Returns the mean number of different cells that a caption reads, and the percentage of captions
    that read only one. A soft map counts as its heaviest cell.
    """
    counts = np.array([len({weights.argmax() for weights in maps}) for maps in captions])
    return {"cells_read": float(counts.mean()), "one_cell": float(100 * (counts == 1).mean())}

"""Attention correctness (Liu et al. 2017): the attention's mass in the boxes of human phrases.

Flickr30k Entities (Plummer et al. 2015) has two files for each photograph. In `Sentences/NAME.txt`
a phrase is marked as ``[/EN#651/animals a lone duck]``, and `Annotations/NAME.xml` has the boxes
of entity 651.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from captioning.config.settings import MAX_WORDS
from captioning.data.screening import Photo
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.cache import FeatureCache
from captioning.encoders.tiles import Box, grid_boxes
from captioning.evaluation.decoding import attend_to_references
from captioning.evaluation.grounding import cover, without_sentinel
from captioning.evaluation.statistics import over_images
from captioning.inference.captioner import Captioner
from captioning.system import files
from captioning.system.errors import CaptioningError

PHRASE = re.compile(r"\[/EN#(\d+)/([^\s/\]]+)[^\s\]]*\s([^\[\]]*)\]")  # entity, first kind, words
PRIOR_CELLS = 8  # the two priors use a grid of this side, whatever the model
CENTRE_DEVIATION = 0.25  # of the centre prior, as a share of the side
MEASURES = ("correctness", "mean", "uniform", "centre")


class Phrase(NamedTuple):
    words: slice  # of its sentence
    kind: str
    boxes: list[Box]


class Annotated(NamedTuple):
    photo: Photo  # with the annotated sentences as its captions
    phrases: list[list[Phrase]]  # of each sentence


def read_phrases(folder: Path, photos: Sequence[Photo], vocabulary: Vocabulary) -> list[Annotated]:
    """Reads the phrases of those `photos` that `folder` annotates.

    A Flickr8k photograph such as 123_abc.jpg is annotated under the name 123.
    """
    sentences = {file.stem: file for file in (folder / "Sentences").glob("*.txt")}
    if not sentences or not (folder / "Annotations").is_dir():
        raise CaptioningError(
            f"{folder} is not in Flickr30k Entities' format. Give --phrases the folder that "
            "holds Sentences/*.txt and Annotations/*.xml."
        )
    annotated = []
    for photo in photos:
        stem = Path(photo.example.name).stem
        file = sentences.get(stem) or sentences.get(stem.partition("_")[0])
        if file:
            boxes = _read_boxes(folder / "Annotations" / f"{file.stem}.xml")
            lines = filter(str.strip, files.split_lines(files.read_text(file)))
            parsed = [_parse(line, boxes, vocabulary) for line in lines]
            parsed = [(text, phrases) for text, phrases in parsed if phrases]
            if parsed:
                texts, phrases = zip(*parsed, strict=True)
                example = replace(photo.example, captions=list(texts))
                annotated.append(Annotated(photo._replace(example=example), list(phrases)))
    if not annotated:
        raise CaptioningError(
            f"{folder} has no boxed phrase for any of these images, such as "
            f"{photos[0].example.name}. Give the --data and --split that it annotates."
        )
    return annotated


def _parse(
    line: str, boxes: dict[str, list[Box]], vocabulary: Vocabulary
) -> tuple[str, list[Phrase]]:
    """Returns the sentence without its markup, and those of its phrases that have a box."""
    text, phrases, done = "", [], 0
    for match in PHRASE.finditer(line):
        entity, kind, words = match.groups()
        text += line[done : match.start()]
        start = len(vocabulary.split(text))
        text += words
        stop = len(vocabulary.split(text))
        if entity in boxes and stop > start:
            phrases.append(Phrase(slice(start, stop), kind, boxes[entity]))
        done = match.end()
    return text + line[done:], phrases


def _read_boxes(path: Path) -> dict[str, list[Box]]:
    """Each entity's boxes. The file counts pixels from 1, and a box includes its last pixel."""
    boxes = defaultdict(list)
    try:
        root = ElementTree.fromstring(files.read_text(path).strip())
        width, height = (float(root.findtext(f"size/{n}", "")) for n in ("width", "height"))
        for thing in root.iterfind("object[bndbox]"):
            left, top, right, bottom = (
                float(thing.findtext(f"bndbox/{n}", "")) for n in ("xmin", "ymin", "xmax", "ymax")
            )
            box = ((left - 1) / width, (top - 1) / height, right / width, bottom / height)
            for name in thing.iterfind("name"):
                boxes[(name.text or "").strip()].append(box)
    except (ElementTree.ParseError, ValueError, ZeroDivisionError) as error:
        raise CaptioningError(
            f"{path} is not an annotation of Flickr30k Entities ({error}). Fetch it again."
        ) from error
    return dict(boxes)


def phrase_grounding(
    model: Captioner, annotated: Sequence[Annotated], cache: FeatureCache, readout: str
) -> dict[str, Any]:
    """The attention's mass inside each phrase's boxes, overall and by kind of phrase.

    `correctness` takes the phrase's best word, as Liu et al. do, and `mean` averages its words.
    Taking the best favours any map that moves, so compare `mean` with the two fixed priors.
    """
    photos = [photo for photo, _ in annotated]
    led = attend_to_references(model, photos, cache, readout, MAX_WORDS)
    sentences = [(n, own) for n, (_, phrases) in enumerate(annotated) for own in phrases]
    lattice = grid_boxes(PRIOR_CELLS, PRIOR_CELLS)
    offsets = (np.arange(PRIOR_CELLS) + 0.5) / PRIOR_CELLS - 0.5
    bell = np.exp(-0.5 * (offsets / CENTRE_DEVIATION) ** 2)
    centre = np.outer(bell, bell) / bell.sum() ** 2
    rows, images, kinds = [], [], []
    for (image, phrases), caption in zip(sentences, led, strict=True):
        for words, kind, boxes in phrases:
            maps = without_sentinel(caption.maps[words])
            if len(maps):
                masses = (maps * cover(boxes, caption.cells)[0]).sum((1, 2))
                share = cover(boxes, lattice)[0]
                rows.append((masses.max(), masses.mean(), share.mean(), (share * centre).sum()))
                images.append(image)
                kinds.append(kind)

    def summary(chosen: np.ndarray) -> dict[str, Any]:
        means, margins = over_images(np.array(rows)[chosen], np.array(images)[chosen]).values()
        return {
            "phrases": int(chosen.sum()),
            **dict(zip(MEASURES, means, strict=True)),
            "margins": margins and dict(zip(MEASURES, margins, strict=True)),
        }

    by_kind = {kind: summary(np.array(kinds) == kind) for kind, _ in Counter(kinds).most_common()}
    return {"images": len(photos), **summary(np.ones(len(rows), bool)), "by_kind": by_kind}

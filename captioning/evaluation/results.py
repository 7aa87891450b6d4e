"""Scoring captions against references, and results files in COCO's format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from captioning import files
from captioning.config import Source
from captioning.console import log, reporting
from captioning.data.dataset import id_key
from captioning.data.sources import read_annotations
from captioning.data.text import tokenize
from captioning.errors import CaptioningError
from captioning.evaluation.meteor import meteor
from captioning.evaluation.metrics import References, Words, summarise

FORMAT = 'Results are a list of {"image_id": ..., "caption": "..."}, one for each image.'


def prepare_references(captions: Sequence[Sequence[str]]) -> References:
    if len(captions) == 1:
        log.warning("CIDEr means nothing on one image: its weights come from the images scored.")
    return References([[tokenize(text) for text in image] for image in captions])


def all_scores(
    captions: Sequence[Words], references: References
) -> tuple[dict[str, float], np.ndarray]:
    """The corpus scores, and each image's tallies."""
    tallies = references.tally(captions)
    return summarise(tallies) | meteor(captions, references.words), tallies


@reporting()
def score(results: str | Path, references: str | Path) -> dict[str, float]:
    """Score any model's captions. `references` is an annotation file or folder in any format."""
    captions = _read_results(Path(results))
    dataset = read_annotations(Path(references), Source())
    known = {id_key(example.id): example.captions for example in dataset.examples}
    if unknown := [key for key in captions if key not in known]:
        raise CaptioningError(
            f"{results}: image id {unknown[0]} is not in {references} ({len(unknown):,} of "
            f"{len(captions):,} ids are not). Give the references of the captioned images."
        )
    if not (scored := [key for key in captions if known[key]]):
        raise CaptioningError(
            f"{references} has no captions for these images. Give a file that has."
        )
    if len(scored) < len(known):
        log.info("Scoring %d of the %d images in %s.", len(scored), len(known), references)
    prepared = prepare_references([known[key] for key in scored])
    scores, _ = all_scores([tokenize(captions[key]) for key in scored], prepared)
    return {"images": len(scored)} | scores


def _read_results(path: Path) -> dict[str, str]:
    entries = files.read_json(path)
    if not isinstance(entries, list) or not entries:
        raise CaptioningError(f"{path} holds no results. {FORMAT}")
    captions: dict[str, str] = {}
    for number, entry in enumerate(entries, 1):
        if not (
            isinstance(entry, dict)
            and "image_id" in entry
            and isinstance(entry.get("caption"), str)
        ):
            raise CaptioningError(f"{path}: entry {number} lacks an id or a caption. {FORMAT}")
        if (key := id_key(entry["image_id"])) in captions:
            raise CaptioningError(f"{path}: image id {key} has two captions. Keep one.")
        captions[key] = entry["caption"]
    return captions

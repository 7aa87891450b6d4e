"""Checks a run's confidence against CIDEr, and its warning against pictures of other kinds."""

import random
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

import captioning
from captioning.cli import guarded
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.encoders.cache import FeatureCache
from captioning.evaluation.metrics import CIDER
from captioning.evaluation.scoring import prepare_references
from captioning.inference.request import Request
from captioning.runs.folder import Run
from captioning.system import files
from captioning.system.process import in_chunks
from experiments.out_of_distribution import KINDS


def warned(results: list[captioning.Caption]) -> str:
    return f"{np.mean([bool(result.unfamiliar) for result in results]):.1%} of {len(results)}"


def main(run: Path, /, split: Literal["val", "test"] = "val", pictures: int = 50) -> None:
    """Measure on a `split` of the run's own data, and on so many `pictures` of each other kind."""
    model, settings = captioning.load(run), Run.open(run).settings()
    cache = FeatureCache(files.cache_folder(settings.cache), model.encoder)
    photos = usable_photos(load_dataset(settings), [split], settings)
    cache.fill({photo.key: photo.path for photo in photos})
    results = []
    for chunk in in_chunks(photos, 64):
        features = cache.read([photo.key for photo in chunk])
        results += model.describe(features, chunk, Request(*model.decoding(None, None)))
    references = prepare_references(
        [photo.example.captions for photo in photos], settings.tokenizer
    )
    cider = 100 * references.tally([result.words for result in results])[:, CIDER]
    confidence = np.array([result.confidence for result in results])
    quarters = np.array_split(confidence.argsort(), 4)
    for rows in quarters:
        low, high = confidence[rows].min(), confidence[rows].max()
        print(f"Confidence {low:.2f} to {high:.2f}: CIDEr {cider[rows].mean():.1f}")
    print(f"Most over least: {cider[quarters[-1]].mean() / cider[quarters[0]].mean():.2f}")
    print(f"Warned of: {split} photographs, {warned(results)}")
    for kind, draw in KINDS.items():
        made = model.caption_many(draw(random.Random(10_000 + n)) for n in range(pictures))
        drawn = [result for result in made if isinstance(result, captioning.Caption)]
        print(f"Warned of: {kind}, {warned(drawn)}")


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

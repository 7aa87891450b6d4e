"""How closely an exported caption.py follows the package, on a data set's validation images.

python -m experiments.onnx_agreement path/to/export path/to/coco-wide --python other/bin/python
"""

import subprocess
import sys
from pathlib import Path

import tyro

import captioning
from captioning.cli import guarded
from captioning.config.settings import Source
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.encoders.cache import FeatureCache
from captioning.evaluation import statistics
from captioning.evaluation.decoding import decode
from captioning.evaluation.metrics import scores
from captioning.evaluation.scoring import prepare_references
from captioning.system import files


def main(export: Path, data: str, /, images: int = 200, python: str = sys.executable) -> None:
    """Run the script in `export` with `python`, whose environment need not have torch."""
    model = captioning.load(export, device="cpu", precision="fp32")
    cache = FeatureCache(files.cache_folder(), model.encoder)
    photos = usable_photos(load_dataset(Source(data=data)), ["val"], Source())[:images]
    cache.fill({photo.key: photo.path for photo in photos})
    ours = [c.text for c in decode(model, photos, cache, *model.decoding(None, None))]
    command = [python, str(export / "caption.py"), *(str(photo.path) for photo in photos)]
    theirs = subprocess.check_output(command, encoding="utf-8").splitlines()

    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    texts = [photo.example.captions for photo in photos]
    references = prepare_references(texts, model.settings.tokenizer)
    onnx, package = (
        scores(references.tally(list(map(model.vocabulary.split, side))))["cider"]
        for side in (theirs, ours)
    )
    gap = statistics.interval([onnx], [package])
    print(f"{same} of {len(photos)} captions are the same")
    print(f"CIDEr {onnx.mean():.1f} against {package.mean():.1f}", end=": ")
    print(f"{gap.mean:+.1f} ± {gap.margin:.1f}")


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

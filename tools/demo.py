"""Trains the two demo models, and scores them.

    python -m tools.demo coco-wide coco-more coco-sample flickr8k

They learn from the training splits of all the data sets given, and no test image.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro

import captioning
from captioning.cli import guarded
from captioning.cli.evaluate import score_line
from captioning.config.settings import Source
from captioning.data.sources import read_annotations
from captioning.runs import models
from captioning.runs.folder import Run

LIMIT = 10_000_000  # bytes
CREDIT = (
    f"{models.COCO_CREDIT} Flickr8k (Hodosh, Young and Hockenmaier 2013): published for research; "
    "the photographs belong to their Flickr owners. Use the model for research and teaching."
)
ARCHITECTURE: dict[str, Any] = {
    "encoder": "dinov2-small",
    "hidden_size": 256,
    "embedding_size": 256,
    "attention_size": 128,
}
RECIPE: dict[str, Any] = {
    "max_vocabulary": 3300,
    "epochs": 4,
    "batch_size": 64,
    "weight_decay": 0.08,
    "dropout": 0.2,
    "cell_dropout": 0.1,
}


def pack(run: Run, file: Path) -> None:
    """The run's model, in half precision, with its data's credit."""
    settings, tensors, header = models.read_model(run.folder)
    tensors |= {name: x.half() for name, x in tensors.items() if name.startswith("decoder.")}
    # It captions in fp32 everywhere, so that all readers see the same words.
    settings = replace(settings, credit=CREDIT, wandb="auto", precision="fp32")
    file.write_bytes(models.shared_file(settings, tensors, header))
    if (size := file.stat().st_size) > LIMIT:
        raise captioning.CaptioningError(f"{file} has {size:,} bytes. Lower the vocabulary's size.")


def main(
    sources: list[str],
    /,
    kinds: tuple[Literal["soft", "hard"], ...] = ("soft", "hard"),
    runs: Path = Path("runs"),
    out: Path = models.DEMO_FOLDER,
) -> None:
    """Train on all the `sources` together, into `runs`, and write the models into `out`."""
    for kind in kinds:
        run, file = Run(runs / f"demo-{kind}"), out / f"demo-{kind}.safetensors"
        places: dict[str, Any] = {"data": sources[0], "more_data": sources[1:], "out": run.folder}
        captioning.train(captioning.Config(kind, wandb="off", **places, **ARCHITECTURE, **RECIPE))
        pack(run, file)
        for source in sources:
            if not _only_for_training(source):
                scores = captioning.evaluate(file, data=source, out=run.evaluations)
                print(f"{file.stem} on {source}: {score_line(scores)}")


def _only_for_training(source: str) -> bool:
    examples = read_annotations(Source(data=source)).examples
    return all(example.split == "train" for example in examples)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

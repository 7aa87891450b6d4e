"""Trains the two demo models, and scores them.

    python -m experiments.demo path/to/coco-sample path/to/flickr8k

They learn from the training and validation splits of all the data sets given. The test splits are
read only at the end, by the finished files.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

import tyro

import captioning
from captioning.cli import guarded
from captioning.cli.evaluate import score_line
from captioning.config.options import Source
from captioning.data.dataset import shuffled
from captioning.data.sources import load_dataset
from captioning.runs import formats, models
from captioning.runs.folder import Run
from captioning.system import files

HELD_OUT = 100  # validation images of each data set, by which a run is watched
LIMIT = 6_000_000  # bytes. It holds the LSTM to this width, and the vocabulary to this size.
SMALL = {"hidden_size": 256, "max_vocabulary": 3300}
QUICK = {"image_size": 224}  # a third of the preset's time to encode, which the explorer waits for


def pooled(sources: list[str], file: Path) -> None:
    """One annotation file. A run makes its own test split, out of the held-out images."""
    rows = []
    for source in sources:
        dataset = load_dataset(Source(data=source))
        val = shuffled(dataset.split("val"), "demo")
        splits = {"train": dataset.split("train") + val[HELD_OUT:], "val": val[:HELD_OUT]}
        rows += [
            {"image": str(example.path), "caption": example.captions, "split": split}
            for split, examples in splits.items()
            for example in examples
            if example.path
        ]
    files.write_json(file, rows, indent=None)


def pack(run: Run, file: Path) -> None:
    """The last epoch's weights, in half precision. The held-out images are too few to choose."""
    settings, tensors, header = models.read_model(run.folder)
    last = formats.read_tensors(run.checkpoint_file, "checkpoint")[0]
    tensors |= {k: last[f"objective.{k}"].half() for k in tensors if k.startswith("decoder.")}
    kept = {name: header[name] for name in ("words", "encoder")}
    shared = models.shareable(replace(settings, wandb="auto"), remember=False)
    formats.write_tensors(file, "model", tensors, kept | shared)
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
    pooled(sources, data := runs / "demo" / "demo-photographs.json")
    for kind in kinds:
        run, file = Run(runs / "demo" / kind), out / f"demo-{kind}.safetensors"
        settings = {"data": data, "out": run.folder, "wandb": "off", "patience": 100}
        captioning.train(captioning.Config.from_preset("best", kind, **settings, **SMALL, **QUICK))
        pack(run, file)
        for source in sources:
            scores = captioning.evaluate(file, data=source, out=run.evaluations)
            print(f"{file.stem} on {source}: {score_line(scores)}")


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

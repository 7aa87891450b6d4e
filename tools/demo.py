"""Trains the two demo models, and writes them into the package.

    python -m tools.demo coco-wide coco-more coco-sample flickr8k

They learn from the training splits of all the data sets given. `captioning evaluate` scores them.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import tyro

import captioning

DEMO_FOLDER = Path(__file__).parents[1] / "captioning" / "demo"
LIMIT = 10_000_000  # bytes in a model file, since the files are committed
CREDIT = (
    "COCO (Lin et al. 2014): the captions are CC BY 4.0, and each photograph has its own Flickr "
    "licence. Flickr8k (Hodosh, Young and Hockenmaier 2013): published for research; "
    "the photographs belong to their Flickr owners. Use the model for research and teaching."
)
SETTINGS: dict[str, Any] = {
    "encoder": "dinov2-small",
    "hidden_size": 256,
    "embedding_size": 256,
    "attention_size": 128,
    "max_vocabulary": 3300,
    "epochs": 4,
    "batch_size": 64,
    "weight_decay": 0.08,
    "dropout": 0.2,
    "cell_dropout": 0.1,
    "precision": "fp32",  # a model captions in its own precision, and all should see the same words
    "credit": CREDIT,
}


def pack(run: Path, file: Path) -> None:
    """Writes the run's model to `file`, with the decoder's weights in half precision."""
    model = captioning.load(run, device="cpu")
    model.decoder.half()
    with tempfile.TemporaryDirectory() as folder:
        saved, exported = Path(folder, file.name), Path(folder, "exported")
        model.save(saved)
        # Exporting removes the last reference to this machine's paths.
        export = [sys.executable, "-m", "captioning", "export", str(saved), str(exported)]
        subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
        size = (exported / "model.safetensors").stat().st_size
        if size > LIMIT:
            sys.exit(f"{file} would have {size:,} bytes, over {LIMIT:,}. Lower max_vocabulary.")
        shutil.copyfile(exported / "model.safetensors", file)


def main(
    sources: list[str],
    /,
    kinds: tuple[Literal["soft", "hard"], ...] = ("soft", "hard"),
    runs: Path = Path("runs"),
    out: Path = DEMO_FOLDER,
) -> None:
    """Train on all the data sets together. The run folders go in `runs`, the models in `out`."""
    for kind in kinds:
        run, file = runs / f"demo-{kind}", out / f"demo-{kind}.safetensors"
        places: dict[str, Any] = {"data": sources[0], "more_data": sources[1:], "out": run}
        captioning.train(captioning.Config(kind, **places, **SETTINGS))
        pack(run, file)
        print(f"Wrote {file}. To score it: captioning evaluate {file} --data {sources[0]}")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except captioning.CaptioningError as error:
        sys.exit(f"Error: {error}")

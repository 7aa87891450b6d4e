"""Trains the demo models, and writes them into the package.

    python -m tools.demo coco-wide coco-more coco-sample flickr8k

They learn from the training splits of all the data sets given. demo-best is then trained on CIDEr
with the first data set alone, which also chooses its read-out and scores it. The script can be
stopped at any moment, and continues from there when it is started again.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro

import captioning
from tools.demo_internals import encode_compiled, pack

Kind = Literal["soft", "hard", "best"]

DEMO_FOLDER = Path(__file__).parents[1] / "captioning" / "demo"
LIMITS = {"soft": 10_000_000, "hard": 10_000_000, "best": 12_000_000}  # bytes, as they are in git
CREDIT = (
    "COCO (Lin et al. 2014): the captions are CC BY 4.0, and each photograph has its own Flickr "
    "licence. Flickr8k (Hodosh, Young and Hockenmaier 2013): published for research; "
    "the photographs belong to their Flickr owners. Use the model for research and teaching."
)
SHARED: dict[str, Any] = {
    "embedding_size": 256,
    "attention_size": 128,
    "epochs": 4,
    "batch_size": 64,
    "weight_decay": 0.08,
    "dropout": 0.2,
    "cell_dropout": 0.1,
    "credit": CREDIT,
}
SMALL = SHARED | {
    "encoder": "dinov2-small",
    "hidden_size": 256,
    "max_vocabulary": 3300,
    "precision": "fp32",  # a model captions in its own precision, and all should see the same words
}
BEST = SHARED | {"preset": "best", "epochs": 3, "hidden_size": 384, "max_vocabulary": 4000}
SELF_CRITICAL: dict[str, Any] = {
    "reward": "cider",
    "reward_epochs": 2,
    "batch_size": 32,
    "dropout": 0.1,
    "cell_dropout": 0.1,
    "max_vocabulary": 1000,  # the model knows these words already, so its file does not grow
    "credit": CREDIT,
}
READOUTS = ("marginal", "expected", "argmax")
# A run ends by captioning its test split. No choice here depends on that, so it is kept short.
TEST_IMAGES = 100


def make_small(kind: Kind, sources: list[str], runs: Path, file: Path) -> None:
    run = runs / file.stem
    captioning.train(
        captioning.Config(kind, data=sources[0], more_data=sources[1:], out=run, **SMALL)
    )
    pack(captioning.load(run, device="cpu"), run, file, LIMITS[kind])


def make_best(sources: list[str], runs: Path, file: Path) -> None:
    """Trains both stages, and keeps the stage and read-out with the best validation CIDEr.

    The validation scores, and the test scores of the finished file, are saved beside that file.
    """
    stages = {name: runs / f"{file.stem}-{name}" for name in ("likelihood", "self-critical")}
    shared: dict[str, Any] = {"data": sources[0], "test_images": TEST_IMAGES, "readout": "marginal"}
    shared["cache"] = runs / "best-cache"  # see `encode_compiled`
    first = captioning.Config(
        "hard", **shared, **BEST, more_data=sources[1:], out=stages["likelihood"]
    )
    encode_compiled(first)
    captioning.train(first)
    second = captioning.Config("hard", **shared, **SELF_CRITICAL, out=stages["self-critical"])
    captioning.train(second.replace(init=stages["likelihood"]))

    validation = [
        {"stage": stage}
        | captioning.evaluate(run, "val", data=sources[0], readout=readout, meteor=False)
        for stage, run in stages.items()
        for readout in READOUTS
    ]
    chosen = max(validation, key=lambda scores: scores["cider"])
    model = captioning.load(stages[chosen["stage"]], device="cpu")
    model.settings = replace(model.settings, readout=chosen["readout"])
    pack(model, stages["likelihood"], file, LIMITS["best"])
    test = captioning.evaluate(file, "test", data=sources[0], out=runs / f"{file.stem}-test")
    text = json.dumps({"validation": validation, "test": test}, indent=1)
    file.with_suffix(".json").write_text(text + "\n", encoding="utf-8")


def main(
    sources: list[str],
    /,
    kinds: tuple[Kind, ...] = ("soft", "hard", "best"),
    runs: Path = Path("runs"),
    out: Path = DEMO_FOLDER,
) -> None:
    """Train on all the data sets together. The run folders go in `runs`, the models in `out`."""
    out.mkdir(parents=True, exist_ok=True)
    for kind in kinds:
        file = out / f"demo-{kind}.safetensors"
        if kind == "best":
            make_best(sources, runs, file)
        else:
            make_small(kind, sources, runs, file)
        print(f"Wrote {file}. To score it: captioning evaluate {file} --data {sources[0]}")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except captioning.CaptioningError as error:
        sys.exit(f"Error: {error}")

"""Trains the demo models, and writes them into the package.

    python -m tools.demo coco-wide coco-more coco-sample flickr8k --tune-also coco-sample

They learn from the training splits of all the data sets given. demo-best is then fine-tuned, and
trained on CIDEr, with only the first data set and those of --tune-also. The first also chooses its
read-out and scores it. The script can be stopped at any moment, and continues from there when it is
started again.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro

import captioning
from tools.demo_internals import encode_compiled, pack, tune_like_the_command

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
BEST = SHARED | {"preset": "best", "epochs": 8, "hidden_size": 384, "max_vocabulary": 4000}
FURTHER: dict[str, Any] = {
    "batch_size": 32,
    "max_vocabulary": 1000,  # the model knows these words already, so its file does not grow
    "credit": CREDIT,
}
# Each of these stages starts from the one before.
LATER_STAGES: dict[str, dict[str, Any]] = {
    "fine-tuning": {
        "epochs": 2,
        "lr": 7e-4,
        "dropout": 0.3,
        "cell_dropout": 0.2,
        "label_smoothing": 0.0,
    },
    "self-critical": {
        "reward": "cider",
        "reward_epochs": 4,
        "reward_lr": 1e-4,  # at the usual rate of 3e-4 it did harm
        "dropout": 0.0,
        "cell_dropout": 0.0,
    },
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


def make_best(sources: list[str], tune_also: tuple[str, ...], runs: Path, file: Path) -> None:
    """Trains every stage, and keeps the stage and read-out with the best validation CIDEr.

    The validation scores, and the test scores of the finished file, are saved beside that file.
    """
    stages = {name: runs / f"{file.stem}-{name}" for name in ("likelihood", *LATER_STAGES)}
    shared: dict[str, Any] = {"data": sources[0], "test_images": TEST_IMAGES, "readout": "marginal"}
    shared["cache"] = runs / "best-cache"  # see `encode_compiled`
    configs = [captioning.Config("hard", **shared, **BEST, more_data=sources[1:])]
    later = shared | FURTHER | {"more_data": tune_also}
    for settings, start in zip(LATER_STAGES.values(), stages.values(), strict=False):
        configs.append(captioning.Config("hard", **later, **settings, init=start))
    encode_compiled(configs[0].replace(out=stages["likelihood"]))

    validation = []
    for (stage, run), config in zip(stages.items(), configs, strict=True):
        # A later stage that does no good keeps its starting model, as its epoch 0.
        kept = {"stage": stage, "epoch": captioning.train(config.replace(out=run))["best_epoch"]}
        for readout in READOUTS:
            scores = captioning.evaluate(run, "val", data=sources[0], readout=readout, meteor=False)
            validation.append(kept | scores)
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
    tune_also: tuple[str, ...] = (),
) -> None:
    """Trains the demo models.

    Args:
        sources: The data sets to train on, all together.
        kinds: The models to make.
        runs: Where to put the run folders.
        out: Where to put the models.
        tune_also: Those of the data sets on which, beside the first, demo-best is fine-tuned.
    """
    unknown = set(tune_also) - set(sources[1:])
    if unknown:  # the model's file would not remember their photographs
        raise captioning.CaptioningError(
            f"--tune-also {min(unknown)} is not among the data sets after the first. Add it there."
        )
    out.mkdir(parents=True, exist_ok=True)
    for kind in kinds:
        file = out / f"demo-{kind}.safetensors"
        if kind == "best":
            make_best(sources, tune_also, runs, file)
        else:
            make_small(kind, sources, runs, file)
        print(f"Wrote {file}. To score it: captioning evaluate {file} --data {sources[0]}")


if __name__ == "__main__":
    tune_like_the_command()
    try:
        tyro.cli(main)
    except captioning.CaptioningError as error:
        sys.exit(f"Error: {error}")

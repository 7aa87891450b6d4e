"""Why hard attention stuck: decoder by estimator by encoder, and CIDEr against K.

    python -m experiments.held_out path/to/coco-sample runs/held-out
    python -m experiments.decoders --data runs/held-out

Flags go on to `captioning compare`.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from captioning.cli import main
from captioning.comparison import findings
from captioning.comparison.study import ROWS
from captioning.viz import plots
from captioning.viz.tables import Table

RECIPE = ["--optimizer", "adamw", "--no-repeat", "0", "--no-shared-draws"]
ENCODERS = {
    "ResNet-50, 7x7": "--encoder resnet50 --image-size 224",
    "ResNet-50, 8x8": "--encoder resnet50",
    "ResNet-50, 10x10": "--encoder resnet50 --image-size 320",
    "DETR's ResNet-50, 7x7": "--encoder resnet50-detr",
    "DETR's ResNet-50, 10x10": "--encoder resnet50-detr --image-size 320",
    "DINOv2, 8x8": "--encoder dinov2-small",
}
MODELS = {
    "votes / no attention": "none",
    "xu / soft": "soft --decoder xu",
    "votes / soft": "soft",
    "xu / leave-one-out": "hard --decoder xu",
    "votes / leave-one-out": "hard --estimator leave-one-out",
    "votes / vimco, K = 2": "hard --anneal 0 --samples 2",
    "votes / vimco, K = 4": "hard --anneal 0 --samples 4",
    "votes / vimco, K = 16": "hard --anneal 0 --samples 16",
    "votes / vimco, K = 64": "hard --anneal 0 --samples 64",
    "votes / vimco, K = 16, annealed": "hard",
    "votes / exact": "hard --estimator exact",
}
COARSE, DEFAULT, *_, DINOV2 = ENCODERS
TRIED = {
    COARSE: [model for model in MODELS if "annealed" not in model],
    DEFAULT: [
        "votes / no attention",
        "votes / soft",
        "votes / vimco, K = 16",
        "votes / vimco, K = 16, annealed",
    ],
    DINOV2: list(MODELS)[:4],
}
ARMS = {
    f"{encoder} / {model}".replace(" = ", " "): f"{MODELS[model]} {flags}"
    for encoder, flags in ENCODERS.items()
    for model in dict.fromkeys([*TRIED.get(encoder, []), "votes / vimco, K = 16"])
}


def table(study: Mapping[str, Any]) -> Table:
    found = {row["arm"]: row for row in study[ROWS]}
    rows = [
        [
            *arm.replace("K ", "K = ").split(" / "),
            findings.number(found[arm]["scores"]["cider"], "mean", 1),
            findings.number(found[arm], "val_cider", 1),
            *(
                findings.number(found[arm]["grounding"]["references"], k, 2)
                for k in ("mass", "swap")
            ),
            findings.number(found[arm], "one_cell", 0),
        ]
        for arm in ARMS
    ]
    titles = [
        "CIDEr, 600 images",
        "CIDEr, 222 others",
        "mass in box",
        "swap test",
        "never moves, %",
    ]
    return Table(["encoder", "decoder", "trained by", *titles], rows)


def plot(study: Mapping[str, Any], path: Path) -> None:
    found = {row["arm"]: row for row in study[ROWS]}
    counts = [2, 4, 16, 64]
    sampled = [found[f"{COARSE} / votes / vimco, K {count}"] for count in counts]
    others = {
        name: found[f"{COARSE} / votes / {name}"] for name in ("exact", "soft", "no attention")
    }
    palette = plots.colours(["vimco", *others])
    figure, (left, right) = plots.panels(2, width=8, height=3.2)
    cider = [row["scores"]["cider"] for row in sampled]
    means, margins = ([x[key] for x in cider] for key in ("mean", "margin"))
    left.errorbar(counts, means, margins, color=palette["vimco"], marker="o", capsize=3)
    swaps = [row["grounding"]["references"]["swap"] for row in sampled]
    right.plot(counts, swaps, color=palette["vimco"], marker="o")
    for name, row in others.items():
        left.axhline(row["scores"]["cider"]["mean"], color=palette[name], linestyle=":")
        right.axhline(row["grounding"]["references"]["swap"], color=palette[name], linestyle=":")
    for panel, title in ((left, "CIDEr, with its 95% interval"), (right, "swap test")):
        panel.set(xscale="log", title=title, xlabel="K, cells drawn for each word")
        panel.set_xticks(counts, map(str, counts))
        panel.minorticks_off()
    plots.legend(figure, {name: {"color": colour} for name, colour in palette.items()})
    plots.save_plot(figure, path)


if __name__ == "__main__":
    sys.exit(main(["compare", "--arms", *map("=".join, ARMS.items()), *RECIPE, *sys.argv[1:]]))

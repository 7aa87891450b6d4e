"""What fine-tuning gains on small domains, against the number of photographs.

    python -m experiments.fine_tuning path/to/coco-wide
    python -m experiments.fine_tuning path/to/coco-wide --domains catalogue --sizes 50 100 1000

A domain is a spreadsheet that is made by rule from the data's test photographs, which no demo
model has trained on. The data needs captions and boxes.
"""

import csv
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import tyro

import captioning
from captioning.cli import guarded
from captioning.config.settings import Source
from captioning.data.dataset import Dataset, Example, shuffled
from captioning.data.sources import load_dataset
from captioning.evaluation import statistics
from captioning.runs.folder import Run
from captioning.training.final_evaluation import cider_of

VAL, TEST = 50, 600
GLOSSARY = {
    "man": "gentleman",
    "men": "gentlemen",
    "woman": "lady",
    "women": "ladies",
    "people": "visitors",
    "person": "visitor",
    "dog": "hound",
    "cat": "feline",
    "sitting": "seated",
    "standing": "positioned",
    "holding": "bearing",
    "riding": "aboard",
    "street": "thoroughfare",
    "next to": "adjacent to",
    "on top of": "atop",
    "large": "sizeable",
    "small": "modest",
}
Writer = Callable[[Example], list[str]]


def catalogue(dataset: Dataset) -> Writer:
    """People's captions in a house style: "View of ...", with a glossary and no articles."""

    def restyled(caption: str) -> str:
        text = re.sub(r"\b(there (is|are)|this is|an?|the|is|are)\b", "", caption.lower())
        text = re.sub(rf"\b({'|'.join(GLOSSARY)})\b", lambda found: GLOSSARY[found[0]], text)
        return " ".join(["View of", *text.split()])

    return lambda example: list(map(restyled, example.captions))


def inventory(dataset: Dataset) -> Writer:
    """One caption, from the boxes: the two kinds that cover the most, with their numbers."""
    boxes = _boxes(dataset)

    def listed(example: Example) -> list[str]:
        areas: Counter[str] = Counter()
        for name, area in (found := boxes.get(example.id, [])):
            areas[name] += round(area)
        counts = Counter(name for name, _ in found)
        parts = [f"{name} x{min(counts[name], 3)}" for name, _ in areas.most_common(2)]
        return [f"Contents: {', '.join(parts)}"] if parts else []

    return listed


def things(dataset: Dataset) -> Writer:
    """People's captions as they are, of the photographs that show no person."""
    boxes = _boxes(dataset)
    peopled = {image for image in boxes if any(name == "person" for name, _ in boxes[image])}
    return lambda example: [] if example.id in peopled else example.captions


def _boxes(dataset: Dataset) -> dict[Any, list[tuple[str, float]]]:
    """Each image's objects, with their areas."""
    record = json.loads(dataset.instances[0].path.read_bytes())
    names = {kind["id"]: kind["name"] for kind in record["categories"]}
    boxes: dict[Any, list[tuple[str, float]]] = {}
    for box in record["annotations"]:
        area = box["bbox"][2] * box["bbox"][3]
        boxes.setdefault(box["image_id"], []).append((names[box["category_id"]], area))
    return boxes


DOMAINS = {"catalogue": catalogue, "inventory": inventory, "things": things}


def write_domain(dataset: Dataset, writer: Writer, size: int, file: Path) -> None:
    """Each size has the same validation and test photographs."""
    examples = [example for example in shuffled(dataset.split("test"), "domain") if writer(example)]
    if len(examples) < TEST + VAL + size:
        raise captioning.CaptioningError(f"{file.stem} has too few photographs. Lower --sizes.")
    splits = ["test"] * TEST + ["val"] * VAL + ["train"] * size
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows(
            [("image", "caption", "split")]
            + [
                (example.path, caption, split)
                for example, split in zip(examples, splits, strict=False)
                for caption in writer(example)
            ]
        )


def main(
    data: str,
    /,
    init: str = "demo-soft",
    domains: tuple[Literal["catalogue", "inventory", "things"], ...] = (
        "catalogue",
        "inventory",
        "things",
    ),
    sizes: tuple[int, ...] = (300,),
    against: str = "{}",
    out: Path = Path("runs/fine-tuning"),
) -> None:
    """Fine-tune `init` with no other flag. `against` gives a second recipe, as JSON."""
    dataset, other = load_dataset(Source(data=data)), json.loads(against)
    for name in domains:
        writer = DOMAINS[name](dataset)
        for size in sizes:
            write_domain(dataset, writer, size, file := out / f"{name}-{size}.csv")
            common: dict[str, Any] = {"data": file, "init": init, "wandb": "off"}
            summary = captioning.train(captioning.Config(**common, out=str(out / file.stem)))
            line = "{0}, {1} photographs: {test[cider]:.1f} CIDEr from {start[test][cider]:.1f}, "
            line += "a gain of {start[gain][mean]:+.1f} ± {start[gain][margin]:.1f}"
            print(line.format(name, size, **summary), flush=True)
            if other:
                runs = [Run(out / file.stem), Run(out / f"{file.stem}-other")]
                captioning.train(captioning.Config(**common | other, out=str(runs[1].folder)))
                lead = statistics.interval(*([cider_of(run, "test")] for run in runs))
                print(f"  over the other recipe: {lead.mean:+.1f} ± {lead.margin:.1f}", flush=True)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

"""`captioning data`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.config.settings import Source
from captioning.system.console import say

SHOWN = 20  # skipped items in the text form


@dataclass(frozen=True, kw_only=True)
class DataFlags(Source):
    """Show what is read from a data set, what is skipped and why. Nothing is trained."""

    data: Positional[str] = "scenes"
    """scenes, coco-<n>, coco-wide, coco, a folder, an annotation file, or hf://datasets/owner/name."""
    json: bool = False
    """Print JSON alone, with every skipped item."""


def run_data(arguments: Sequence[str]) -> None:
    flags = parse(DataFlags, "data", arguments)
    from captioning.data import tokenizers
    from captioning.data.dataset import Skip
    from captioning.data.screening import Photo, inspect, listed, without_leaks
    from captioning.data.sources import load_dataset, report_reading

    dataset = load_dataset(flags)
    report_reading(flags, dataset)
    tokenizers.announce(dataset.captions(), tokenizers.suited_to(dataset.captions()))
    here = [e for e in dataset.examples if e.path and (e.url is None or e.path.exists())]
    results = inspect(here, flags)
    broken = [result for result in results if isinstance(result, Skip)]
    without_leaks(dataset, [result for result in results if isinstance(result, Photo)], flags)
    skipped = broken + dataset.leaks + dataset.skipped
    splits = {name: len(dataset.split(name)) for name in ("train", "val", "test")}
    counts = {
        "format": dataset.format,
        "images": len(dataset.examples),
        "captions": sum(len(example.captions) for example in dataset.examples),
        "splits": splits,
        "readable": len(here) - len(broken),
        "fields": dataset.fields,
    }
    if flags.json:
        say(json.dumps(counts | {"skipped": [skip._asdict() for skip in skipped]}))
        return
    say(f"Format: {dataset.format}")
    say("Images: {images:,}, of which {readable:,} are here and readable".format_map(counts))
    say(f"Captions: {counts['captions']:,}")
    say("Splits: " + ", ".join(f"{count:,} {name}" for name, count in splits.items()))
    if first := next((example for example in dataset.examples if example.captions), None):
        say(f"First: {first.name}: {first.captions[0]}")
    say(f"Skipped: {len(skipped):,}" + (" (--json lists all)" if len(skipped) > SHOWN else ""))
    if skipped:
        say(listed(skipped, SHOWN))

"""`captioning data`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from captioning.cli.flags import parse
from captioning.config.settings import Source
from captioning.system.console import say

SHOWN = 20  # how many skipped items are listed without --json


@dataclass(frozen=True, kw_only=True)
class DataFlags(Source):
    """Show what is read from a data set, and what is skipped and why, without training."""

    data: Positional[str] = "scenes"
    """The data set: a folder, an annotation file, hf://datasets/owner/name, or one of the built-in
    names scenes, coco, coco-wide and coco-<n> (such as coco-5k)."""
    json: bool = False
    """Print the summary as JSON, with every skipped item and the reason."""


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
    first = next((example for example in dataset.examples if example.captions), None)
    if first:
        say(f"First: {first.name}: {first.captions[0]}")
    say(f"Skipped: {len(skipped):,}" + (" (--json lists all)" if len(skipped) > SHOWN else ""))
    if skipped:
        say(listed(skipped, SHOWN))

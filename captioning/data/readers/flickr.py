"""The token files of Flickr8k and Flickr30k: `name.jpg#0`, a tab, and the caption."""

import re
from pathlib import Path

from captioning import files
from captioning.config import Split
from captioning.data.dataset import Dataset, Example, Skip

TOKEN_LINE = re.compile(r"([^\t\r\n]{1,255}?\.[\w.]{1,12})#\d+ *(?:\t+([^\t]*)|$)")
SPLIT_LISTS: dict[Split, str] = {
    "train": "*trainImages.txt",
    "val": "*devImages.txt",
    "test": "*testImages.txt",
}


def read(path: Path, text: str) -> Dataset:
    splits = {
        name.strip(): split
        for split, pattern in SPLIT_LISTS.items()
        for listing in path.parent.glob(f"[!.]{pattern}")
        for name in files.read_text(listing).splitlines()
    }
    dataset = Dataset("flickr", path)
    examples: dict[str, Example] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if match := TOKEN_LINE.match(line.strip()):
            name = match[1]
            example = examples.setdefault(name, Example(name, name, split=splits.get(name)))
            dataset.add_caption(example, match[2], f"line {number}")
        elif line.strip():
            dataset.skipped.append(Skip(f"line {number}", "it is not name#number, tab, caption"))
    dataset.examples = list(examples.values())
    return dataset

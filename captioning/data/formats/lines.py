"""A line for each caption, with no header: Flickr's `name.jpg#0`, or a name and a space."""

import re
from collections.abc import Callable
from pathlib import Path

from captioning.config.options import Split
from captioning.data.dataset import Dataset
from captioning.data.formats.records import Record, collect
from captioning.data.images import SUFFIXES, is_image_name
from captioning.system import files
from captioning.system.console import log

_SUFFIX = f"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
# Flickr8k-CN has #zhc#0. A spreadsheet may have changed the tab, and added quotation marks.
_TOKEN = re.compile(
    r'(?P<quote>"?)(?P<name>[^\t"]{1,255}?\.[\w.]{1,12}|[\w-]{1,255})(?:#[a-z]+)?#\d+(?P<closed>"?)'
    r"(?: *(?P<gap>[\t,;|])|[ \xa0]+|$)(?P<caption>.*)"
)
_SPACED = re.compile(
    rf"([^\t,;|\"]{{1,255}}?{_SUFFIX}|(?=[\w./-]*\d)[\w./-]{{1,255}}+(?![^\t,;|]*{_SUFFIX}))"
    r"[ \xa0]+(?![\s,;|])(.*)"
)
SPLIT_LISTS: dict[Split, str] = {
    "train": "*trainImages.txt",
    "val": "*devImages.txt",
    "test": "*testImages.txt",
}


def are_tokens(head: list[str]) -> bool:
    """A name such as #1.jpg in a table is not enough."""
    found = [match for line in head if (match := _TOKEN.match(line.strip()))]
    return any(is_image_name(m["name"]) for m in found) or 2 * len(found) > len(head)


def are_spaced(head: list[str]) -> bool:
    return 2 * sum(bool(_SPACED.match(line.strip())) for line in head) > len(head)


def read_tokens(path: Path, lines: list[str]) -> Dataset:
    tabbed = []

    def pair(line: str) -> tuple[str, str] | None:
        if not (match := _TOKEN.match(line)):
            return None
        gap = match["gap"] or "\t"
        if "\t" in (caption := match["caption"].strip(f"{gap} ")):
            tabbed.append(match["name"])
        if match["quote"] and not match["closed"]:  # the whole line is quoted
            caption = f'"{caption}'
        saved_as_csv = match["quote"] or gap != "\t" or '""' in caption
        if saved_as_csv and re.fullmatch(r'"(?:[^"]|"")*+"', caption):
            caption = caption[1:-1].replace('""', '"')
        return match["name"], caption

    dataset = _read(Dataset("flickr", path), lines, pair, "it is not name#number and a caption")
    if tabbed:
        log.warning(
            "%s: a second tab was read as a part of the caption, first for %s. If it starts "
            "another column, remove that.",
            *(path, tabbed[0]),
        )
    return dataset


def read_spaced(path: Path, lines: list[str], insist: bool) -> Dataset:
    """With `insist`, any first word is a name."""

    def pair(line: str) -> tuple[str, str] | None:
        match = _SPACED.match(line) or (re.match(r"(\S+)\s+(.*)", line) if insist else None)
        return (match[1], match[2]) if match else None

    dataset = Dataset("lines", path, uses={"delimiter"})
    return _read(dataset, lines, pair, "it is not a name, a space and a caption")


def _read(
    dataset: Dataset, lines: list[str], pair: Callable[[str], tuple[str, str] | None], fault: str
) -> Dataset:
    splits = {
        name: split
        for split, pattern in SPLIT_LISTS.items()
        for listing in dataset.origin.parent.glob(f"[!.]{pattern}")
        for line in files.read_text(listing).splitlines()
        for name in (line.strip(), line.strip().rpartition(".")[0])
    }

    def record(place: str, line: str) -> Record:
        if not (found := pair(line)):
            return Record(place, "", [], fault=fault)
        return Record(place, found[0], [found[1]], splits.get(found[0]))

    numbered = ((f"line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip())
    return collect(dataset, (record(*line) for line in numbered))

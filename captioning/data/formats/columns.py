"""Which columns of a table, or keys of an object, hold the image, the captions and the split."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from captioning.config.options import Source
from captioning.data.dataset import split_named
from captioning.data.formats.records import DISOWNED, Record, captions_in, disowned
from captioning.data.images import is_image_name
from captioning.system.errors import CaptioningError

# Matched against a name in lower case, with only its letters and digits.
IMAGE = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|id)?s?|path")
CAPTION = re.compile(r"captions?(text)?\d*")
TEXT = re.compile(r"(text|txt|comment|sentence|description|alttext|raw|prompt|report)s?\d*")
SPLIT = re.compile(r"split|set|subset|partition")
ID = re.compile(r"(image|img|coco)id")
_NUMBERED = re.compile(r"(?<=\.\w{3})#\d+$")  # as Flickr numbers an image's captions
_MIXED = re.compile(r"(?=.*\d)(?=.*[A-Za-z_])")  # like SCAN_02, and unlike a row's number
FLAGS = {"image_column", "caption_column"}


class Packed(NamedTuple):
    """A field that held a photograph's bytes, which are now in a file."""

    name: str
    path: Path


@dataclass(frozen=True)
class Columns:
    origin: Path
    image: int
    captions: list[int]
    split: int | None
    alias: int | None
    flags: dict[str, int]

    def record(self, place: str, row: Sequence[Any]) -> Record:
        image = _first(row[self.image])
        split = None if self.split is None else row[self.split]
        return Record(
            place,
            name_in(image),
            [caption for index in self.captions for caption in captions_in(row[index])] or [""],
            split_named(split, f"{self.origin}, {place}"),
            None if self.alias is None else str(row[self.alias]),
            image.path if isinstance(image, Packed) else None,
            disowned({flag: row[index] for flag, index in self.flags.items()}),
        )


def _first(field: Any) -> Any:
    """Of several views, such as a radiograph's two."""
    return next(iter(field), None) if isinstance(field, list) else field


def name_in(field: Any) -> str:
    if isinstance(field := _first(field), dict):
        field = field.get("path") or field.get("url")
    if isinstance(field, Packed):
        return field.name
    return "" if field is None else _NUMBERED.sub("", str(field))


def plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def named(pattern: re.Pattern[str], header: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(header) if pattern.fullmatch(plain(name))]


def find_columns(
    path: Path, header: Sequence[str], rows: Sequence[Sequence[Any]], source: Source
) -> Columns:
    """By the flags, else by the names in `header`, else by what the first `rows` hold."""

    def holding(test: Callable[[Any], object]) -> list[int]:
        return sorted({i for row in rows for i, x in enumerate(row[: len(header)]) if test(x)})

    def refuse(role: str, found: Sequence[int]) -> CaptioningError:
        shown = found or range(min(len(header), 20))
        names = ", ".join(f"{i + 1} {header[i][:40]!r}" for i in shown)
        fault = f"several columns could hold the {role}s" if found else f"no column holds {role}s"
        return CaptioningError(
            f"{path}: {fault} (columns: {names}). Name one with --{role}-column"
            + ("." if found else ", or add one.")
        )

    def flagged(role: str, choice: str) -> list[int]:
        numbered = [int(choice) - 1] if choice.isdecimal() else []
        found = [i for i, name in enumerate(header) if plain(name) == plain(choice)] or numbered
        if not found or not 0 <= found[0] < len(header):
            raise refuse(role, [])
        return found

    split = next(iter(named(SPLIT, header)), None)
    by_name = named(IMAGE, header)
    by_content = holding(lambda x: isinstance(_first(x), Packed)) or holding(
        lambda x: is_image_name(name_in(x))
    )
    spaced = holding(lambda x: not str(x).strip().isascii() or " " in str(x).strip())
    bare = [index for index in range(len(header)) if index not in (*spaced, split)]
    ids = [index for index in holding(lambda x: _MIXED.match(str(x))) if index in bare] or bare
    images = [index for index in by_name if index in by_content] or by_content or by_name or ids
    if source.image_column:
        images = flagged("image", source.image_column)
    if len(images) != 1:
        raise refuse("image", images)

    captions = named(CAPTION, header) or named(TEXT, header)
    if source.caption_column:
        captions = flagged("caption", source.caption_column)
    elif len({plain(header[index]).rstrip("0123456789") for index in captions}) != 1:
        wordy = holding(lambda x: re.search(r"[^\W\d_]", str(captions_in(x))))
        others = [index for index in wordy if index not in (*images, split)]
        captions = captions or [index for index in others if index in spaced] or others
        if len(captions) != 1:
            raise refuse("caption", captions)
    aliases = named(ID, header) + named(re.compile("id"), header)
    alias = next((index for index in aliases if index not in images), None)
    flags = {name: index for index, name in enumerate(header) if name in DISOWNED}
    return Columns(path, images[0], captions, split, alias, flags)

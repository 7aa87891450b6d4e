"""Which columns of a table, or keys of a record, hold the image, the captions and the split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from captioning.config import Source
from captioning.data.images import is_image_name
from captioning.errors import CaptioningError

# Matched against a name in lower case, with only its letters and digits.
IMAGE = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|id)?|path")
CAPTION = re.compile(r"captions?(text)?\d*")
TEXT = re.compile(r"(text|comment|sentence|description|alttext|raw|prompt)s?\d*")
SPLIT = re.compile(r"split|set|subset|partition")


@dataclass(frozen=True)
class Columns:
    image: int
    captions: list[int]
    split: int | None


def plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def named(pattern: re.Pattern[str], header: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(header) if pattern.fullmatch(plain(name))]


def find_columns(
    path: Path, header: Sequence[str], rows: Sequence[Sequence[object]], source: Source
) -> Columns:
    """By the flags, else by the names in `header`, else by what the first `rows` hold."""

    def holding(test: "re.Pattern[str] | None") -> list[int]:
        fields = [(i, str(field)) for row in rows for i, field in enumerate(row[: len(header)])]
        return sorted(
            {i for i, field in fields if (test.search(field) if test else is_image_name(field))}
        )

    def refuse(role: str, found: Sequence[int]) -> CaptioningError:
        names = ", ".join(f"{i + 1} {header[i][:40]!r}" for i in found or range(len(header)))
        fault = f"several columns could hold the {role}s" if found else f"no column holds {role}s"
        return CaptioningError(
            f"{path}: {fault} (columns: {names}). Name one with --{role}-column."
        )

    def flagged(role: str, choice: str) -> list[int]:
        numbered = [int(choice) - 1] if choice.isdecimal() else []
        found = [i for i, name in enumerate(header) if plain(name) == plain(choice)] or numbered
        if not found or not 0 <= found[0] < len(header):
            raise refuse(role, [])
        return found

    by_name, by_content = named(IMAGE, header), holding(None)
    images = [index for index in by_name if index in by_content] or by_content or by_name
    if source.image_column:
        images = flagged("image", source.image_column)
    if len(images) != 1:
        raise refuse("image", images)

    split = next(iter(named(SPLIT, header)), None)
    captions = named(CAPTION, header) or named(TEXT, header)
    if source.caption_column:
        captions = flagged("caption", source.caption_column)
    elif len({plain(header[index]).rstrip("0123456789") for index in captions}) != 1:
        wordy = holding(re.compile(r"[^\W\d_]"))
        captions = captions or [index for index in wordy if index not in (*images, split)]
        if len(captions) != 1:
            raise refuse("caption", captions)
    return Columns(images[0], captions, split)

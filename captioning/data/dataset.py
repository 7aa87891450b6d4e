"""`Dataset`, which every annotation format is read into, and how its splits are made."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from captioning.config.settings import Source, Split
from captioning.data.tokenizers import has_words, unmarked
from captioning.system.console import log
from captioning.system.errors import CaptioningError

ImageId = int | str

MAX_CAPTION_CHARACTERS = 10_000
MAX_HELD_OUT = 5000  # images in a held-out split that we make, as in Karpathy's COCO splits
SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(slots=True)
class Example:
    """One photograph with its captions."""

    id: ImageId  # as it appears in results files
    name: str  # of the photograph, as the annotations give it
    captions: list[str] = field(default_factory=list)
    split: Split | None = None
    path: Path | None = None  # None until the photograph is found
    url: str | None = None  # where it can be fetched, if `path` is not there yet
    squash_to: int | None = None  # the side of the square to which a download is resized
    alias: str | None = None  # another id that the annotations give it
    added_from: Path | None = None  # the origin of its data set, if --more-data added it
    original: str | None = None  # if it has duplicates, the smallest id in their group

    def put_in(self, split: Split | None, place: str) -> None:
        """Assigns the split. Raises if the row at `place` contradicts an earlier one."""
        if split and self.split and split != self.split:
            raise CaptioningError(
                f"{place}: {self.name} is in both {self.split} and {split}. Put all its rows in "
                "one split."
            )
        self.split = split or self.split


class Skip(NamedTuple):
    """A photograph or caption that is left out, and why."""

    item: str
    reason: str


class BoxFile(NamedTuple):
    """A file of objects' boxes in COCO's instances format."""

    path: Path
    prefix: str = ""  # turns an id in the file into ours, as with set2/


@dataclass
class Dataset:
    """The examples of a data set, and a record of how they were read."""

    format: str
    origin: Path
    examples: list[Example] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    leaks: list[Skip] = field(default_factory=list)  # duplicates of held-out photographs
    files: list[Path] = field(default_factory=list)  # the annotation files that were read
    instances: list[BoxFile] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)  # the column for image, caption, split
    added: list[str] = field(default_factory=list)  # the descriptions of added data sets
    unused: int = 0  # images that were cut from a split to make it smaller

    def description(self) -> str:
        """Says what was read, with an example, so that a wrong choice of field is seen at once."""
        roles = ", ".join(f"{role}s from {field!r}" for role, field in self.fields.items())
        lines = [f"Read {self.origin} ({self.format}): {roles}."]
        first = next((example for example in self.examples if example.captions), None)
        if first:
            lines.append(f"  For example, {first.name}: {first.captions[0][:200]}")
        return "\n".join(lines + self.added)

    def split(self, name: str) -> list[Example]:
        """The examples of one split, or every example for "all"."""
        return [example for example in self.examples if name in ("all", example.split)]

    def captions(self) -> Iterator[str]:
        return (caption for example in self.examples for caption in example.captions)

    def add_caption(self, example: Example, caption: object, place: str = "") -> None:
        """Adds a caption to `example`, or records in `skipped` why it cannot be used."""
        item = f"{example.name} ({place})" if place else example.name
        if isinstance(caption, str) and len(caption) > MAX_CAPTION_CHARACTERS:
            reason = f"a caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters"
            self.skipped.append(Skip(item, reason))
        elif not isinstance(caption, str) or not has_words(unmarked(caption)):
            self.skipped.append(Skip(item, "a caption is blank, or has no words"))
        else:  # JSON can hold half of a surrogate pair, which no encoding takes
            example.captions.append(" ".join(caption.encode(errors="replace").decode().split()))

    def extend(self, other: "Dataset", split: Split | None) -> None:
        """Add another file's images. Those without a split of their own go to `split`."""
        self.examples += [replace(e, split=e.split or split) for e in other.examples]
        self.skipped += other.skipped
        self.files += other.files
        self.instances += other.instances

    def add(self, other: "Dataset", prefix: str) -> None:
        """Add another data set, with `prefix` before its ids so that they differ from ours."""
        self.examples += [
            replace(e, id=f"{prefix}{e.id}", name=prefix + e.name, added_from=other.origin)
            for e in other.examples
        ]
        self.files += other.files
        self.added.append(other.description())
        self.skipped += [Skip(prefix + item, reason) for item, reason in other.skipped]
        self.instances += [BoxFile(boxes.path, prefix) for boxes in other.instances]

    def keep(self, split: Split, count: int, setting: str) -> None:
        """Cuts a split down to `count` images. A smaller subset lies inside every larger one."""
        examples = shuffled(self.split(split), "subset")
        if count > len(examples):
            raise CaptioningError(
                f"{setting} asks for {count:,} images, but {self.origin} has {len(examples):,} "
                f"in its {split} split. Ask for fewer."
            )
        self.unused += len(examples) - count
        dropped = {id(example) for example in examples[count:]}
        self.examples = [example for example in self.examples if id(example) not in dropped]

    def complete_splits(self, source: Source, added: bool = False) -> None:
        """Makes whichever of the three splits the annotations lack, by moving whole images.

        A data set that is `added` by --more-data needs no held-out images of its own, so its
        training split is left whole.
        """
        given = {example.split for example in self.examples if example.captions}
        for example in self.examples:
            if not example.captions and given and example.split != "test":
                example.split = None
                self.skipped.append(Skip(example.name, "it has no caption"))
            elif not example.captions:
                example.split = "test"  # there is nothing to learn, but it can be captioned
            elif given == {None}:
                example.split = "train"
            elif example.split is None:
                self.skipped.append(Skip(example.name, "it is in no split"))

        train, val = (_in_split_order(self.split(name)) for name in ("train", "val"))
        if len(val) > 1 and not self.split("test"):  # like COCO, whose test captions are secret
            self._divide(val, source)
        if added and given != {None}:
            return
        tenth = min(max(len(train) // 10, 1), MAX_HELD_OUT)
        for name, asked in sizes_asked(source).items():
            if not self.split(name) and (asked or len(train) > tenth):
                train = train[self._hold_out(train, name, asked or tenth, "train") :]

    def _divide(self, val: list[Example], source: Source) -> None:
        """Makes a test split from half of `val`, or from more if the flags ask for that."""
        sizes = {name: size for name, size in sizes_asked(source).items() if size}
        half = min(len(val) // 2, MAX_HELD_OUT)
        if max(sizes.values(), default=0) <= half and not source.whole_splits:
            sizes = {}  # the halves are shrunk afterwards
        rest = min(max(len(val) - sizes["val"], 1), MAX_HELD_OUT) if "val" in sizes else half
        size = self._hold_out(val, "test", sizes.get("test", rest), "val")
        if sizes.get("val", 0) > len(val) - size:
            raise self._too_few("val", sizes["val"], len(val) - size, "val")
        _assign(val[_past_copies(val, size + sizes.get("val", MAX_HELD_OUT)) :], "train")

    def shrink_splits(self, source: Source) -> None:
        """Cut the held-out splits down to the sizes asked for. The other images are not used."""
        for split, asked in sizes_asked(source).items():
            size = len(self.split(split))
            if asked and asked > size:
                log.warning("--%s-images does nothing here: that split has %d images.", split, size)
            elif asked:
                self.keep(split, asked, f"--{split}-images")

    def _hold_out(self, examples: list[Example], split: Split, size: int, source: Split) -> int:
        """Moves the first `size` examples and their duplicates to `split`. Returns their number."""
        if size >= len(examples):
            raise self._too_few(split, size, max(len(examples) - 1, 0), source)
        size = _past_copies(examples, size)
        _assign(examples[:size], split)
        return size

    def _too_few(self, split: Split, size: int, spare: int, source: Split) -> CaptioningError:
        return CaptioningError(
            f"--{split}-images asks for {size:,} images, but {self.origin} has only {spare:,} to "
            f"spare in its {source} split. Ask for fewer."
        )


def sizes_asked(source: Source) -> dict[Split, int | None]:
    return {"val": source.val_images, "test": source.test_images}


def id_key(image: object) -> str:
    """An image id as text. 12, "12" and 12.0, as pandas may write it, are the same id."""
    return str(image).removesuffix(".0")


def shuffled(examples: Iterable[Example], salt: str) -> list[Example]:
    """Shuffles by a hash of each id, so the order does not depend on the seed or the rows."""
    return sorted(examples, key=lambda example: _hash(salt, example.id))


def _hash(salt: str, image: ImageId) -> bytes:
    return hashlib.sha256(ascii((salt, id_key(image))).encode()).digest()


def _in_split_order(examples: Iterable[Example]) -> list[Example]:
    """Shuffles the examples, keeping the duplicates of a photograph next to each other."""
    return sorted(examples, key=lambda e: _hash("split", e.original or e.id))


def _past_copies(examples: list[Example], cut: int) -> int:
    """The first index from `cut` on that does not separate a photograph from its duplicates."""
    while (
        cut < len(examples)
        and examples[cut].original
        and examples[cut].original == examples[cut - 1].original
    ):
        cut += 1
    return cut


def split_named(name: object, place: str) -> Split | None:
    """The split that a value such as "dev" or "val2014" names, or None if it is blank."""
    word = "" if name is None else str(name).strip().lower()
    if not word:
        return None
    split = SPLIT_NAMES.get(word.rstrip("0123456789_- "))  # as in val2014
    if not split:
        raise CaptioningError(
            f"{place}: {name!r} is not a split. Write train, val or test; or give --split-column "
            "another column, or none."
        )
    return split


def split_in(name: str) -> Split | None:
    """The split that a file's name or path mentions, if any."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def _assign(examples: Iterable[Example], split: Split) -> None:
    for example in examples:
        example.split = split

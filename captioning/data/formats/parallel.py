"""A file of image names beside files of captions, line for line, as in Multi30k."""

import re
from collections.abc import Iterator
from pathlib import Path

from captioning.config.options import Source
from captioning.data.dataset import Dataset, split_in
from captioning.data.formats.records import Record, collect
from captioning.data.images import is_image_name
from captioning.system import files
from captioning.system.errors import CaptioningError

_ROLE = re.compile(r"(images?|imgs?|photos?|(file)?names?|files?|ids?|list|cap(tion)?s?|text)\d*")
_TEXT = re.compile(r"\.(txt|list|lst|[a-z]{2})", re.I)  # two letters are a language


def are_names(head: list[str]) -> bool:
    return bool(head) and all(is_image_name(x) and not re.search("[,;\t|]", x) for x in head)


def groups(folder: Path) -> dict[Path, list[Path]]:
    """Each file of names in or just below `folder`, with the files that are called like it."""
    found = sorted({*folder.glob("[!.]*.*"), *folder.glob("[!.]*/[!.]*.*")})
    texts = [path for path in found if _TEXT.fullmatch(path.suffix) and path.is_file()]
    heads = {path: _head(path) for path in texts[:200]}
    prose = [p for p, head in heads.items() if not any(map(_names_an_image, head))]
    lists = (path for path, head in heads.items() if are_names(head))
    pairs = {names: [p for p in prose if _subject(p) == _subject(names)] for names in lists}
    return {names: captions for names, captions in pairs.items() if captions}


def _head(path: Path) -> list[str]:
    """Only the suffixes of names matter here, and those are ASCII in any encoding."""
    with path.open("rb") as file:
        lines = file.read(4000).replace(b"\0", b"").decode("ascii", "ignore").splitlines()
    return [line for line in lines[:5] if line.strip()]


def _names_an_image(line: str) -> bool:
    return any(map(is_image_name, re.split(r'[\s,;|#"]', line)))


def _subject(path: Path) -> list[str]:
    """train_images.txt and train.1.en are both of "train"."""
    words = re.split(r"[-_ ]", path.name.partition(".")[0].lower())
    return [word for word in words if not _ROLE.fullmatch(word) and not re.fullmatch(r"\d", word)]


def read(folder: Path, found: dict[Path, list[Path]], source: Source) -> Dataset:
    kinds = sorted({path.suffix[1:] for paths in found.values() for path in paths})
    if (kind := source.caption_column or (kinds[0] if len(kinds) == 1 else None)) not in kinds:
        raise CaptioningError(
            f"{folder} has captions in files that end in {', '.join(kinds)}. Choose one, as in "
            f"--caption-column {kinds[-1]}."
        )

    def lines_of(path: Path) -> list[str]:
        return files.split_lines(files.read_text(path, source.encoding).rstrip())

    def records() -> Iterator[Record]:
        for listing, paths in found.items():
            names, split = lines_of(listing), split_in(listing.name)
            for path in (path for path in paths if path.suffix[1:] == kind):
                if len(captions := lines_of(path)) != len(names):
                    raise CaptioningError(
                        f"{path} has {len(captions):,} lines and {listing} has {len(names):,}. "
                        "Give each name one line of captions, in the same order."
                    )
                for number, (name, caption) in enumerate(zip(names, captions, strict=True), 1):
                    if name.strip() or caption.strip():
                        yield Record(f"{path.name}, line {number}", name, [caption], split)

    return collect(Dataset("parallel", folder, uses={"caption_column"}), records())

"""Reads line-for-line data, as in Multi30k: a list of image names, and files of captions."""

import re
from pathlib import Path

from captioning.config.settings import Source
from captioning.data.dataset import Dataset, split_in
from captioning.data.formats import fields, read_text
from captioning.data.formats.fields import Fields, Row
from captioning.data.formats.records import collect
from captioning.data.images import is_image_name
from captioning.system import decoding, files
from captioning.system.errors import CaptioningError

_TEXT_SUFFIX = re.compile(r"\.(txt|list|lst|[a-z]{2})", re.I)  # or a language, such as .en
_ROLE = re.compile(  # words in a file's name that only say what kind of file it is
    r"(images?|imgs?|photos?|(file)?names?|files?|ids?|list|cap(tion)?s?|text)\d*|\d"
)


def _lines(path: Path, source: Source) -> list[str]:
    return files.split_lines(read_text(path, source.encoding).rstrip())


def _head(path: Path) -> list[str]:
    """Returns the lines among a file's first five that are not blank."""
    lines = files.split_lines(decoding.preview(path))
    return [line for line in lines[:5] if line.strip()]


def lists_names(path: Path) -> bool:
    """Whether a file starts with one image name on each line, and nothing else."""
    head = _head(path)
    return bool(head) and all(is_image_name(x) and not re.search('[,;\t|{"]', x) for x in head)


def find(paths: list[Path]) -> dict[Path, list[Path]]:
    """Pairs each list of names with the caption files named like it.

    For example, train_images.txt is paired with train.1.en and train.2.en.
    """

    def subject(path: Path) -> list[str]:
        words = re.split(r"[-_ ]", path.name.partition(".")[0].lower())
        return [word for word in words if not _ROLE.fullmatch(word)]

    def names_an_image(path: Path) -> bool:
        return any(map(is_image_name, re.split(r'[\s,;|#"]', " ".join(_head(path)))))

    texts = sorted(path for path in paths if _TEXT_SUFFIX.fullmatch(path.suffix))[:200]
    prose = [path for path in texts if not names_an_image(path)]
    pairs = {x: [p for p in prose if subject(p) == subject(x)] for x in filter(lists_names, texts)}
    return {names: captions for names, captions in pairs.items() if captions}


def read(folder: Path, found: dict[Path, list[Path]], source: Source) -> Dataset:
    """Reads the paired files as a data set. --caption-column chooses a suffix, such as en or de."""
    kinds = sorted({path.suffix[1:] for paths in found.values() for path in paths})
    kind = source.caption_column or (kinds[0] if len(kinds) == 1 else "")
    if kind not in kinds:
        raise CaptioningError(
            f"{folder} has captions in files that end in {', '.join(kinds)}. Choose one, as in "
            f"--caption-column {kinds[-1]}."
        )
    rows = []
    for listing, path in ((x, p) for x in found for p in found[x] if p.suffix[1:] == kind):
        names, captions = _lines(listing, source), _lines(path, source)
        if len(names) != len(captions):
            raise CaptioningError(
                f"{path} has {len(captions):,} lines and {listing} has {len(names):,}. "
                "Give each name one line of captions, in the same order."
            )
        rows += [
            Row(f"{path.name}, line {n}", {"image": name, kind: caption}, split_in(listing.name))
            for n, (name, caption) in enumerate(zip(names, captions, strict=True), 1)
            if name.strip() or caption.strip()
        ]
    table = fields.table_of("parallel", folder, rows, source, Fields(captions=((kind,),)))
    return collect(table, source)

"""Telling our own earlier output from any other file, so that only our own is ever replaced.

A picture or a page carries `MARK` in its metadata. A table or a JSON file is known by how it
starts, and an .npz file by the names of its arrays.
"""

import re
import zipfile
from pathlib import Path

from PIL import Image

from captioning.system.errors import CaptioningError

MARK = "show-attend-tell output"
HEAD_BYTES = 2000  # of a file, within which its kind shows
_MARK = MARK.encode()
_STARTS = {
    ".csv": rb"image_id,caption,bleu1,bleu2,bleu3,bleu4,|word,count,log_prob,entropy,mass_in_box,",
    ".json": rb'\{\s*"format_version": \d+,\s*"(split|images)":|'
    rb'\[\n \{\n  "image_id": .*\n  "caption"',
    ".html": rb'(?s).*<link rel="icon" href="data:,">\s*<title>Attention on |'
    rb'.*<meta name="generator" content="%s">' % _MARK,
    ".svg": rb"(?s)<\?xml[^>]*>\s*<!DOCTYPE svg.*<dc:title>%s</dc:title>" % _MARK,
}
_STARTS[".htm"] = _STARTS[".html"]
_MATPLOTLIB_PDF = (
    b"%PDF-1.4\n%\xac\xdc \xab\xba\n"  # a paper that includes a figure has its mark too
)
_ARRAYS = {"image_ids.npy", "word_log_probs.npy", "attention.npy", "distribution.npy"}


def refuse_foreign(*paths: str | Path | None) -> None:
    """Raises if writing any of `paths` would destroy something that this package did not write."""
    for path in (Path(path) for path in paths if path):
        if path.exists() and not is_replaceable(path):
            raise CaptioningError(
                f"{path} exists, and is not an earlier output of this kind, so it was not "
                "overwritten. Give the output another name, or delete that file first."
            )


def is_replaceable(path: Path) -> bool:
    """Whether an existing path is an empty file, or one that this package wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        return True
    suffix = path.suffix.lower()
    if suffix in _STARTS:
        return re.match(_STARTS[suffix], head) is not None
    if suffix == ".pdf":
        return head.startswith(_MATPLOTLIB_PDF) and b"/Creator (%s)" % _MARK in path.read_bytes()
    try:
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return set(archive.namelist()) >= _ARRAYS
        with Image.open(path, formats=["PNG", "GIF"]) as picture:
            return picture.info.get("Software") == MARK or picture.info.get("comment") == _MARK
    except (OSError, zipfile.BadZipFile, Image.DecompressionBombError):
        return False

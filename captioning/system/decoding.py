"""Turns the bytes of users' text files into text. chardet detects the encoding."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path

import chardet

from captioning.system.console import log
from captioning.system.errors import CaptioningError

_PASSAGE = re.compile(rb'[^\r\n"]+')  # a line, or a quoted part of one
_EAST_ASIAN = re.compile("[\u3040-\ud7af]")  # kana, Chinese characters and hangul


def decode_text(content: bytes, origin: object, encoding: str | None = None) -> str:
    """Returns the text of one file. `origin` names the file in messages."""
    return decode_together({str(origin): content}, origin, encoding)[str(origin)]


def decode_together(
    contents: Mapping[str, bytes], origin: object, encoding: str | None = None
) -> dict[str, str]:
    """Returns the texts of files that come from one place, `origin`, by their names.

    A file of a few words is too short to reveal its encoding, so one encoding is detected from
    all the files. Only a file that has a byte-order mark, or is UTF-16, is judged by itself.
    """
    if encoding:
        return {name: _decode(content, name, encoding) for name, content in contents.items()}
    unmarked = {name: content for name, content in contents.items() if not _is_marked(content)}
    joined = b"\n".join(unmarked.values())
    shared = _detect(joined)
    if not joined.isascii() and not shared.lower().startswith("utf"):
        _refuse_mixed_encodings(unmarked, joined, shared)
        log.info("%s was read as %s. If its letters look wrong, give --encoding.", origin, shared)
    return {
        name: _decode(content, name, shared if name in unmarked else _detect(content))
        for name, content in contents.items()
    }


def preview(path: Path, size: int = 4000) -> str:
    """Returns the text of a file's first `size` bytes, from which its layout can be judged."""
    with path.open("rb") as file:
        content = file.read(size)
    return content.decode(_detect(content), errors="replace").removeprefix("\ufeff")


def _detect(content: bytes) -> str:
    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
    )
    return found["encoding"] or "utf-8"


def _is_marked(content: bytes) -> bool:
    marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return content.startswith(marks) or b"\0" in content


def _decode(content: bytes, name: object, encoding: str) -> str:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise CaptioningError(
            f"{name}, line {_line_of(error, encoding)}, is not text in {encoding}. Save the whole "
            "file as UTF-8, or give its --encoding, such as gbk or cp1251."
        ) from error
    except (LookupError, UnicodeError) as error:
        raise CaptioningError(
            f"{name} cannot be read as {encoding} ({error}). Give another --encoding, such as "
            "utf-8, gbk or cp1251."
        ) from error


def _line_of(error: UnicodeDecodeError, encoding: str) -> int:
    before = error.object[: error.start].decode(encoding, errors="replace")
    return 1 + len(re.findall(r"\r\n?|\n", before))


def _refuse_mixed_encodings(contents: Mapping[str, bytes], joined: bytes, found: str) -> None:
    """Raises if a part of the text is UTF-8, because reading it as `found` would garble it."""
    passages = [passage for passage in _PASSAGE.findall(joined) if not passage.isascii()]
    in_utf8 = [x.decode() for x in passages if x.decode(errors="ignore").encode() == x]
    is_multi_byte = len(joined.decode(found, errors="replace")) < len(joined)
    if is_multi_byte and 2 * len(in_utf8) < len(passages):
        # A word or two of GBK is often valid UTF-8 by chance, but hardly ever as Chinese.
        in_utf8 = [text for text in in_utf8 if len(_EAST_ASIAN.findall(text)) > 1]
    if not in_utf8:
        return
    for name, content in contents.items():
        try:
            content.decode()
        except UnicodeDecodeError as error:
            raise CaptioningError(
                f"{name}, line {_line_of(error, 'utf-8')}, is not UTF-8, but other lines are, so "
                "no single encoding reads them all. Retype that line and any like it, and save "
                "as UTF-8. If everything is in one other encoding, give it as --encoding."
            ) from error

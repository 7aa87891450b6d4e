"""Reading and writing files so that a crash or a full disk loses nothing."""

import hashlib
import json
import os
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer
import platformdirs

from captioning.system.console import log
from captioning.system.errors import CaptioningError

MAX_ANNOTATION_BYTES = 600_000_000  # full COCO's largest file, instances_train2017, has 470 MB
MAX_DEPTH = 32  # of lists and objects inside each other
MAX_UNPACKED = 200_000_000, 50  # bytes, and so many more for each byte of the packed file
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # that need no --encoding


def cache_folder(chosen: str | Path | None = None) -> Path:
    """Where features, downloads and drawn scenes are kept, for all runs to share."""
    default = os.environ.get("CAPTIONING_CACHE") or platformdirs.user_cache_dir("show-attend-tell")
    return Path(chosen or default).expanduser().absolute()


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def fit_name(name: str) -> str:
    """As part of a new file's name: without what a terminal or a disk would not take, and short."""
    plain = "".join(c if c.isprintable() and c not in '\\/:*?"<>|' else "_" for c in name[:100])
    return plain.encode()[:120].decode(errors="ignore")  # a name has 255 bytes, not letters


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """A failed write names no file, or a temporary one. This names `path`."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only if the block ends well."""
    temporary = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    with naming_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def read_text(path: Path, encoding: str | None = None) -> str:
    """An annotation or results file, in Unicode or Windows-1252 unless `encoding` is given."""
    if not path.is_file():
        raise CaptioningError(f"{path} is not a file. Check the path.")
    if (size := path.stat().st_size) > MAX_ANNOTATION_BYTES:
        raise CaptioningError(
            f"{path} has {size / 1e6:,.0f} MB; the limit for an annotation file is "
            f"{MAX_ANNOTATION_BYTES / 1e6:,.0f} MB. Use a part of it."
        )
    return decode_text(path.read_bytes(), path, encoding)


def decode_text(content: bytes, origin: object, encoding: str | None = None) -> str:
    """As Unicode if it is valid as that, however odd the text looks."""
    order = ENCODINGS
    if encoding:  # other files of the same data may well be in UTF-8
        order = [encoding] if encoding.lower().startswith("utf") else ["utf_8", encoding]
    valid = charset_normalizer.from_bytes(
        content, cp_isolation=order, threshold=100, preemptive_behaviour=False
    )
    found = min(valid, key=lambda match: match.encoding not in ENCODINGS[:-1], default=None)
    if found is None:
        raise CaptioningError(
            f"{origin} is not text in {encoding or 'Unicode or Windows-1252'}. Give its "
            "--encoding, such as gbk or cp1251, or save it as UTF-8."
        )
    if found.encoding == "cp1252" and not encoding and not content.isascii():
        log.warning(
            "%s was read as Windows-1252. If its letters look wrong, give --encoding.", origin
        )
    return str(found)


def split_lines(text: str) -> list[str]:
    """At the line ends of any system, and not, like `str.splitlines`, at rarer separators."""
    return re.split(r"\r\n?|\n", text)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, origin: object) -> Any:
    with parsing_json(origin):
        return json.loads(text, strict=False)


@contextmanager
def parsing_json(origin: object) -> Iterator[None]:
    try:
        with limiting_depth(origin):
            yield
    except ValueError as error:
        raise CaptioningError(
            f"{origin} is not valid JSON ({error}). Mend it there, or save or fetch it again."
        ) from error


@contextmanager
def limiting_depth(origin: object) -> Iterator[None]:
    """The readers raise `RecursionError` at `MAX_DEPTH`, and Python's parser does further on."""
    try:
        yield
    except RecursionError:
        raise CaptioningError(
            f"{origin} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
        ) from None


def limit_unpacking(path: Path, size: int) -> int:
    """Raises if `path` may not unpack to `size` bytes. Returns the most that it may."""
    allowance, ratio = MAX_UNPACKED
    if size > (limit := allowance + ratio * path.stat().st_size):
        raise CaptioningError(
            f"{path} unpacks to {size / 1e6:,.0f} MB or more; the limit is {allowance // 10**6} MB "
            f"plus {ratio} times its size. Save it without compression, or use a part of it."
        )
    return limit


def zipped_names(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        log.warning("%s is cut short, or is not a zip. Fetch it again.", path)
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def unzipped(path: Path, cache: str | None) -> Path:
    """A folder in the cache with a zip's files. Those that are absent or damaged are written."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            limit_unpacking(path, sum(member.file_size for member in members))
            key = hashlib.sha256(ascii([(m.filename, m.CRC) for m in members]).encode())
            folder = cache_folder(cache) / "unpacked" / key.hexdigest()[:32]
            for member in members:
                parts = re.split(r"[/\\:]", member.filename)
                file = folder.joinpath(*(part for part in parts if part != ".."))
                if not file.is_file() or zlib.crc32(file.read_bytes()) != member.CRC:
                    with atomic(file) as temporary, temporary.open("wb") as target:
                        shutil.copyfileobj(archive.open(member), target)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise CaptioningError(
            f"{path} is cut short, or cannot be unzipped ({error}). Fetch it again, or unpack it."
        ) from error
    return folder


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Refuse, before anything is written, if `size` bytes do not fit in the cache `folder`."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < size:
        raise CaptioningError(
            f"{purpose} need {size / 1e9:.2f} GB in {folder}, which has {free / 1e9:.2f} GB free. "
            "Free some space, use fewer images, or choose another disk with --cache."
        )

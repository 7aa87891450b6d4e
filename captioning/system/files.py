"""Reads and writes files, so that a crash or a full disk loses nothing."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
import psutil
from tqdm import tqdm

from captioning.system.decoding import decode_text
from captioning.system.errors import CaptioningError

MAX_ANNOTATION_BYTES = 600_000_000  # full COCO's largest file, instances_train2017, has 470 MB
MAX_DEPTH = 32  # of lists and objects inside each other
_COMMENT = re.compile(r"//|/\*|#")
HOST = f"{zlib.crc32(platform.node().encode()):08x}"  # tells machines that share a disk apart


def cache_folder(chosen: str | Path | None = None) -> Path:
    """Returns the folder where all runs share features, downloads and drawn scenes."""
    default = os.environ.get("CAPTIONING_CACHE") or platformdirs.user_cache_dir("show-attend-tell")
    return Path(chosen or default).expanduser().absolute()


def content_hash(path: Path) -> str:
    """Returns 32 hexadecimal digits that identify the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def fit_name(name: str) -> str:
    """Returns `name` shortened, and without unsafe characters, for use in a new file's name."""
    plain = "".join(c if c.isprintable() and c not in '\\/:*?"<>|' else "_" for c in name[:100])
    return plain.encode()[:120].decode(errors="ignore")  # the limit on a name is in bytes


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Makes an `OSError` name `path`. A failed write would name a temporary file, or none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` only if the block succeeds.

    The file is written inside a temporary folder, because a temporary file from `tempfile` could
    be read by its owner alone. The folder's name says which process made it.
    """
    prefix = f".partial-{HOST}-{os.getpid()}-"
    with naming_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_partial_files_once(path.parent)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
            temporary = Path(folder, f".partial{path.suffix}")
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            os.replace(temporary, path)


def remove_partial_files(folder: Path, *, everything: bool = False) -> None:
    """Removes what `atomic` left in `folder` when its process was killed.

    What another process may still be writing is kept, unless `everything` is true.
    """
    for partial in folder.glob(".partial-*"):
        with contextlib.suppress(OSError):  # its writer may have just finished
            if everything or not _may_be_in_use(partial):
                if partial.is_dir():
                    shutil.rmtree(partial)
                else:
                    partial.unlink()


def _may_be_in_use(partial: Path) -> bool:
    """A process on another machine cannot be looked up, so it is given a day to finish."""
    writer = re.match(r"\.partial-(\w+)-(\d+)-", partial.name)
    if not writer or time.time() - partial.stat().st_mtime > 24 * 3600:
        return False
    return writer[1] != HOST or psutil.pid_exists(int(writer[2]))


_remove_partial_files_once = functools.cache(remove_partial_files)


def protect_inputs(outputs: Iterable[str | Path | None], inputs: Iterable[object]) -> None:
    """Raises if writing an output would overwrite an input, even through a link or another path."""
    existing = [path for path in outputs if path and os.path.isfile(path)]
    if not existing:
        return
    read = [given for given in inputs if isinstance(given, str | Path) and os.path.isfile(given)]
    for path in existing:
        if any(os.path.samefile(path, given) for given in read):
            raise CaptioningError(
                f"{path} is an input of this command, and was not overwritten. Give the output "
                "another name."
            )


def require_suffix(flag: str, path: str | Path | None, suffix: str) -> None:
    """Raises unless `path` ends in `suffix`, so that a slip cannot overwrite a photograph or model.

    `flag` is the command-line flag that the message names.
    """
    if path and (Path(path).suffix.lower() != suffix or Path(path).is_dir()):
        raise CaptioningError(f"{flag} cannot be {path}. Name a file that ends in {suffix}.")


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns the text of an annotation or results file. `encoding` is detected if not given."""
    return decode_text(read_bytes(path), path, encoding)


def read_bytes(path: Path) -> bytes:
    """Returns the content of an annotation or results file, unless it is over the size limit."""
    if not path.is_file():
        raise CaptioningError(f"{path} is not a file. Check the path.")
    size = path.stat().st_size
    if size > MAX_ANNOTATION_BYTES:
        raise CaptioningError(
            f"{path} has {size / 1e6:,.0f} MB; the limit for an annotation file is "
            f"{MAX_ANNOTATION_BYTES / 1e6:,.0f} MB. Use a part of it."
        )
    return path.read_bytes()


def split_lines(text: str) -> list[str]:
    """Splits at CR, LF or CRLF. `str.splitlines` would also split at characters such as U+2028."""
    return re.split(r"\r\n?|\n", text)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, origin: object) -> Any:
    with parsing_json(origin):
        return json.loads(text, strict=False)


@contextmanager
def parsing_json(origin: object) -> Iterator[None]:
    """Turns the JSON parser's errors into a message that names the file, `origin`."""
    try:
        with limiting_depth(origin):
            yield
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and _COMMENT.match(error.doc, error.pos):
            raise CaptioningError(
                f"{origin} has a comment on line {error.lineno}, and JSON allows none. Remove it."
            ) from error
        raise CaptioningError(
            f"{origin} is not valid JSON ({error}). Correct it, or save or fetch it again."
        ) from error


@contextmanager
def limiting_depth(origin: object) -> Iterator[None]:
    """Turns a `RecursionError` into a message that the file is nested too deeply.

    Our readers raise that error at `MAX_DEPTH`, and Python's JSON parser at a greater depth.
    """
    try:
        yield
    except RecursionError:
        raise CaptioningError(
            f"{origin} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
        ) from None


def format_bytes(size: int) -> str:
    """Returns a size such as 75.3 kB or 1.77 GB."""
    return re.sub(r"(?=[kMGT]?B$)", " ", tqdm.format_sizeof(size, "B"), count=1)


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Raises if `size` bytes do not fit in `folder`. `purpose` says what they are needed for."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < size:
        raise CaptioningError(
            f"{purpose} need {format_bytes(size)} in {folder}, which has {format_bytes(free)} "
            "free. Free some space, use fewer images, or choose another disk with --cache."
        )

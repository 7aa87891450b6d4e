"""Unpacks zips into the cache, and limits how much any kind of archive may unpack to."""

import hashlib
import re
import shutil
import zipfile
import zlib
from pathlib import Path

from captioning.system import files
from captioning.system.console import log
from captioning.system.errors import CaptioningError

MAX_UNPACKED = 200_000_000, 50  # a fixed number of bytes, and a multiple of the archive's size


def limit_unpacking(path: Path, size: int) -> int:
    """Raises if `size` bytes are more than the archive may unpack to. Returns that limit."""
    allowance, ratio = MAX_UNPACKED
    limit = allowance + ratio * path.stat().st_size
    if size > limit:
        raise CaptioningError(
            f"{path} unpacks to {size / 1e6:,.0f} MB or more; the limit is {allowance // 10**6} MB "
            f"plus {ratio} times its size. Save it without compression, or use a part of it."
        )
    return limit


def zipped_names(path: Path) -> list[str]:
    """Returns the names of the files in a zip, or none, with a warning, if it is damaged."""
    if not zipfile.is_zipfile(path):
        log.warning("%s is cut short, or is not a zip. Fetch it again.", path)
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def unzipped(path: Path, cache: str | None) -> Path:
    """Unpacks a zip into the cache and returns the folder. Files already there are reused."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            limit_unpacking(path, sum(member.file_size for member in members))
            key = hashlib.sha256(ascii([(m.filename, m.CRC) for m in members]).encode())
            folder = files.cache_folder(cache) / "unpacked" / key.hexdigest()[:32]
            for member in members:
                parts = re.split(r"[/\\:]", member.filename)
                file = folder.joinpath(*(part for part in parts if part != ".."))
                if not file.is_file() or zlib.crc32(file.read_bytes()) != member.CRC:
                    with files.atomic(file) as temporary, temporary.open("wb") as target:
                        shutil.copyfileobj(archive.open(member), target)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise CaptioningError(
            f"{path} is cut short, or cannot be unzipped ({error}). Fetch it again, or unpack it."
        ) from error
    return folder

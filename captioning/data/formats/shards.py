"""Parquet files and WebDataset tars, which have their photographs inside.

They are read as a stream. Each photograph goes to a file in the cache, named by its content.
"""

import hashlib
import itertools
import os
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from captioning.config.options import Source
from captioning.data.dataset import Dataset, split_in
from captioning.data.formats import objects
from captioning.data.formats.columns import Packed
from captioning.data.images import is_image_name
from captioning.system import files
from captioning.system.console import progress
from captioning.system.errors import CaptioningError

SUFFIXES = (".parquet", ".tar", ".tar.gz", ".tgz")


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read(origin: Path, paths: Sequence[Path], source: Source) -> Dataset:
    """Shards of one kind. In a folder, each one's split is in its name or in its folder's."""
    store = files.cache_folder(source.cache) / "unpacked"
    kind = "parquet" if paths[0].suffix.lower() == ".parquet" else "webdataset"

    def entries() -> Iterator[objects.Entry]:
        for path in paths:
            name = path.name if path == origin else path.relative_to(origin).as_posix()
            split = None if path == origin else split_in(name)
            samples = _rows(path) if kind == "parquet" else _samples(path, source.encoding)
            for number, sample in enumerate(samples, 1):
                entry = {key: _unpacked(value, store) for key, value in sample.items()}
                entry["split"] = entry.get("split") or split
                yield f"{name}, row {number}", entry

    listed = list(progress(entries(), "Unpacking", "row"))
    return objects.read(Dataset(kind, origin), listed, source)


def _unpacked(value: Any, store: Path) -> Any:
    """A field with files in place of bytes, and without arrays of numbers."""
    if isinstance(value, list):
        kept = (item for item in value if not isinstance(item, int | float))
        return [_unpacked(item, store) for item in kept]
    if isinstance(value, bytes):
        value = {"bytes": value}
    if not isinstance(value, dict):
        return value
    if not isinstance(content := value.get("bytes"), bytes):
        return {key: _unpacked(item, store) for key, item in value.items()}
    key = hashlib.sha256(content).hexdigest()[:32]
    name = str(value.get("path") or key)
    path = store / key[:2] / f"{key}.image"
    if not path.exists():
        files.write_bytes(path, content)
    return Packed(name, path)


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        # With a buffer, it holds a page at a time, and not a whole group of rows.
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            for batch in table.iter_batches(16, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise _damaged(path, "Parquet", error) from error


def _samples(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """A sample is a run of files whose names agree up to the first dot."""
    captioned = False
    for key, members in itertools.groupby(_members(path), lambda member: _key(member[0])):
        sample: dict[str, Any] = {}
        for name, content in members:
            if is_image_name(name):
                sample["image"] = {"path": name, "bytes": content}
                continue
            text = files.decode(content, f"{path}: {name}", encoding)
            if name.lower().endswith(".json"):
                notes = files.parse_json(text, f"{path}: {name}")
                sample = (notes if isinstance(notes, dict) else {"caption": notes}) | sample
            else:
                sample["caption"] = files.split_lines(text.strip())
        captioned |= "image" in sample and len(sample) > 1
        yield {"image": None, "id": key} | sample
    if not captioned:
        raise CaptioningError(
            f"{path} is not a WebDataset shard: no photograph in it is followed by its .txt or "
            ".json. Unpack it, and give the folder."
        )


def _key(name: str) -> str:
    folder, file = posixpath.split(name)
    return posixpath.join(folder, file.partition(".")[0])


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(path, "r|*") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                name = posixpath.normpath(member.name)
                wanted = is_image_name(name) or name.lower().endswith((".txt", ".caption", ".json"))
                if member.isfile() and wanted and not posixpath.basename(name).startswith("."):
                    if member.size > files.MAX_ANNOTATION_BYTES:
                        raise ValueError(f"{name} has {member.size / 1e6:,.0f} MB")
                    if content := archive.extractfile(member):
                        yield name, content.read()
    except (tarfile.TarError, EOFError, ValueError) as error:
        raise _damaged(path, "tar", error) from error


def _damaged(path: Path, kind: str, error: Exception) -> CaptioningError:
    pointer = " It may be a Git LFS pointer: run `git lfs pull`." * (os.path.getsize(path) < 300)
    return CaptioningError(
        f"{path} is cut short, or is not a {kind} file ({error}). Fetch it again.{pointer}"
    )

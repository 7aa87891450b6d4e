"""Reads Parquet, Arrow and WebDataset files as rows.

The files are streamed. Each photograph inside is written to the cache, named by its content's hash.
"""

import contextlib
import hashlib
import json
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from captioning.config.settings import Source
from captioning.data import unpacking
from captioning.data.dataset import split_in
from captioning.data.formats import fields, objects
from captioning.data.formats.fields import ImageFile, RawTable, Row
from captioning.data.images import is_image_name
from captioning.system import decoding, files
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError

KINDS = {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
KINDS |= dict.fromkeys((".tar", ".tar.gz", ".tgz"), "webdataset")
ROW_BYTES = 500  # the least memory that a row takes, for the limit on unpacking
_NUMBER = re.compile(r"(.*?)(\d+)(?:-of-(\d+))?(?:-[0-9a-f]{16})?\.\D*")


def kind_of(path: Path) -> str | None:
    """Returns "parquet", "arrow" or "webdataset" by the file's suffix, or None for other files."""
    return next((kind for end, kind in KINDS.items() if path.name.lower().endswith(end)), None)


def read_archives(origin: Path, paths: Sequence[Path], source: Source) -> RawTable:
    """Reads shards of one kind. In a folder, a shard's path gives its split."""
    store, kind = files.cache_folder(source.cache) / "unpacked", str(kind_of(paths[0]))
    _warn_of_gaps(paths)

    def rows() -> Iterator[Row]:
        for path in paths:
            name = path.name if path == origin else path.relative_to(origin).as_posix()
            split = None if path == origin else split_in(name)
            samples = _samples(path, store, source) if kind == "webdataset" else _arrow(path, store)
            for number, sample in enumerate(samples, 1):
                yield Row(f"{name}, row {number}", objects.with_chat(sample), split)

    return fields.table_of(kind, origin, list(progress(rows(), "Unpacking", "row")), source)


def _warn_of_gaps(paths: Sequence[Path]) -> None:
    """Warns if a numbered series of shards, such as train-00003-of-00008, is incomplete."""
    series: dict[tuple[Path, str | None], set[str]] = defaultdict(set)
    for path in paths:
        if match := _NUMBER.fullmatch(path.name):
            series[path.with_name(f"{match[1]}*"), match[3]].add(match[2])
    for (name, total), labels in series.items():
        have = set(map(int, labels))
        first = int(max(have) == int(total)) if total else min(have)  # some count from 1
        last = first + int(total) - 1 if total else max(have)
        absent = last - first + 1 - len(have)
        if absent > 0 and (total or absent <= len(have)):
            gap = next(n for n in range(first, last + 1) if n not in have)
            label = str(gap).zfill(len(min(labels)))
            log.warning("%s lacks %d of its shards, from %s. Fetch them too.", name, absent, label)


def _unpacked(value: Any, store: Path) -> Any:
    """Returns a value with its bytes replaced by files in `store`, and without lists of numbers."""
    if isinstance(value, list):
        return [_unpacked(item, store) for item in value if not isinstance(item, int | float)]
    if isinstance(value, bytes):
        value = {"bytes": value}
    if not isinstance(value, dict):
        return value
    content = value.get("bytes")
    if not isinstance(content, bytes):
        return {key: _unpacked(item, store) for key, item in value.items()}
    key = hashlib.sha256(content).hexdigest()[:32]
    path = store / key[:2] / f"{key}.image"
    if not path.exists() or path.read_bytes() != content:
        files.write_bytes(path, content)
    return ImageFile(str(value.get("path") or key), path)


def _arrow(path: Path, store: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of a Parquet or Arrow file."""
    import pyarrow
    from pyarrow import ipc, parquet

    size = 0
    with refusing_damage(path, pyarrow.ArrowException), pyarrow.OSFile(str(path)) as file:
        if kind_of(path) == "parquet":  # the buffer keeps one page in memory at a time
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            meta = table.metadata
            groups = map(meta.row_group, range(meta.num_row_groups))
            chunks = [group.column(n) for group in groups for n in range(meta.num_columns)]
            sizes = [chunk.total_uncompressed_size + chunk.num_values for chunk in chunks]
            limit = unpacking.limit_unpacking(path, sum(sizes) + ROW_BYTES * meta.num_rows)
            batches = table.iter_batches(min(limit // max([1, *sizes]), 16), use_threads=False)
        elif file.read_at(6, 0) == b"ARROW1":
            batches = map((table := ipc.open_file(file)).get_batch, range(table.num_record_batches))
        else:
            file.seek(0)
            batches = ipc.open_stream(file)
        for batch in batches:
            size += batch.nbytes + ROW_BYTES * batch.num_rows
            unpacking.limit_unpacking(path, size)
            about = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
            features, columns = about.get("info", {}).get("features", {}), {}
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                with contextlib.suppress(ValueError, OverflowError):  # times in nanoseconds fail
                    columns[name] = [_unpacked(value, store) for value in column.to_pylist()]
                feature = features.get(name)
                if isinstance(feature, dict) and "names" in feature:  # numbered classes
                    columns[name] = list(map(dict(enumerate(feature["names"])).get, columns[name]))
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))


def _samples(path: Path, store: Path, source: Source) -> Iterator[dict[str, Any]]:
    """Yields the samples of a WebDataset shard.

    The files of one sample share a key, and their extensions are its fields, as in 0.jpg and 0.txt.
    """

    def keys(name: str) -> list[str]:  # the longest first, since a key may hold dots too
        return [name[: dot.start()] for dot in re.finditer(r"\.(?!.*/)", name)][::-1]

    captioned = False
    for members in _members(path, store):
        of_texts = {key for name in members if not is_image_name(name) for key in keys(name)}
        stems = of_texts & {keys(name)[0] for name in members if is_image_name(name)}
        texts = {f"{path}: {name}": x for name, x in members.items() if isinstance(x, bytes)}
        decoded = decoding.decode_together(texts, path, source.encoding)
        groups: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, content in members.items():
            key = next((key for key in keys(name) if key in stems), keys(name)[-1])
            groups[key][name[len(key) + 1 :]] = decoded.get(f"{path}: {name}", content)
        for key, group in groups.items():
            captioned |= len(set(map(type, group.values()))) > 1
            yield _sample(group, path, key)
    if not captioned:
        raise CaptioningError(
            f"{path} is not a WebDataset shard: no photograph in it has its .txt or .json. "
            "Unpack it, and give the folder."
        )


def _sample(group: dict[str, Any], path: Path, key: str) -> dict[str, Any]:
    """Builds one sample from `group`, which maps extensions to photographs and to text."""
    sample: dict[str, Any] = {"id": key}
    for end, content in sorted(group.items()):
        origin, field = f"{path}: {key}.{end}", end if "." in end else "caption"
        if isinstance(content, ImageFile):
            sample["image" if "." not in end and "image" not in sample else end] = content
        elif not end.lower().endswith("json"):
            sample[field] = files.split_lines(content.strip())
        else:
            parsed = files.parse_json(content, origin)
            if isinstance(parsed, dict) and "." not in end:
                sample = parsed | sample
            else:
                sample.setdefault(field, parsed)
    return sample


def _members(path: Path, store: Path) -> Iterator[dict[str, Any]]:
    """Yields a tar's photographs and text files by name, once for each tar joined into it."""
    part: dict[str, Any] = {}
    end = 0
    with refusing_damage(path, tarfile.TarError), tarfile.open(path, ignore_zeros=True) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name, gap, end = posixpath.normpath(member.name), member.offset > end, archive.offset
            if gap:
                log.warning(
                    "%s is two tars joined, or damaged, at %s. Reading went on past that point.",
                    path,
                    name,
                )
            if gap or name in part:
                yield part
                part = {}
            wanted = is_image_name(name) or name.lower().endswith((".txt", ".caption", ".json"))
            unpacking.limit_unpacking(path, max(end, member.size))
            if member.isfile() and wanted and not posixpath.basename(name).startswith("."):
                content = archive.extractfile(member).read()  # type: ignore[union-attr]
                picture = {"path": name, "bytes": content}
                part[name] = _unpacked(picture, store) if is_image_name(name) else content
        size = archive.fileobj.tell()
        if size <= end or size % tarfile.BLOCKSIZE:
            raise EOFError("it has no end mark")
    yield part


@contextlib.contextmanager
def refusing_damage(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns the errors that a damaged archive causes into a message that names it."""
    errors += (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError)
    try:
        yield
    except errors as error:
        if isinstance(error, OSError) and error.filename:  # the disk's fault, not the file's
            raise
        pointer = " It may be a Git LFS pointer: run `git lfs pull`." * (path.stat().st_size < 300)
        raise CaptioningError(
            f"{path} is cut short, or is not {path.suffix} ({error}). Fetch it again.{pointer}"
        ) from error

"""From a table's rows to a data set or to results, with warnings where they look misread."""

import ast
import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from captioning.config.settings import Source
from captioning.data.dataset import Dataset, Example, Skip, id_key, split_named
from captioning.data.formats import fields
from captioning.data.formats.fields import Field, ImageFile, RawTable, Row, values_at
from captioning.data.tokenizers import unmarked
from captioning.system.console import log

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.S)
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)+\]", re.S)
_PHRASE = re.compile(r"\[/EN#\d+\S* ([^][]*)\]")  # as Flickr30k Entities marks one
_MARKUP = re.compile(  # HTML, JSON, BBCode, Markdown, or a terminal's colours
    r"""</?(?!unk>)[A-Za-z|][^<>]{0,80}>|&(lt|quot|#\d+);|\{\s*["']|\[/|\*\*\w|\x1b\["""
)
SEPARATORS, DOUBTFUL = ("|||", "||", "|", "<sep>", "###"), (";", "\n", "\t", " / ")


def rows_of(table: RawTable) -> Iterator[Row]:
    """A row that lists images, each with its own captions, gives a row for each."""
    paths = [field[:-1] for field in (table.fields.image, *table.fields.captions)]

    def apart(values: dict[str, Any], shared: Field) -> Iterator[dict[str, Any]]:
        if not shared:
            yield values
            return
        inner = values.get(shared[0])
        for item in inner if isinstance(inner, list) and inner else [inner]:
            for part in apart(item if isinstance(item, dict) else {}, shared[1:]):
                yield values | {shared[0]: part}

    if not (shared := tuple(os.path.commonprefix(paths))):  # noqa: RUF071
        return iter(table.rows)
    return (row._replace(values=x) for row in table.rows for x in apart(row.values, shared))


def first_at(row: Row, field: Field | None) -> Any:
    """Of several images, such as a radiograph's two views, the first is taken."""
    return next(iter(values_at(row.values, field)), None) if field else None


def image_in(row: Row, table: RawTable) -> tuple[str, Path | None]:
    """Its name, which is empty if it has none, and its file if the container knows it."""
    image = first_at(row, table.fields.image)
    name, path = image if isinstance(image, ImageFile) else (image, None)
    name = "" if name is None else str(name).strip().replace("\\", "/")
    name = fields.NUMBERED.sub("", name) if fields.is_file_name(name) else name
    return name and posixpath.normpath(name), path


def texts_in(row: Row, table: RawTable) -> list[Any]:
    """A field may also hold a list of captions that Python or NumPy has printed."""
    texts = []
    for value in (x for field in table.fields.captions for x in values_at(row.values, field)):
        try:
            printed = isinstance(value, str) and _PRINTED_LIST.fullmatch(value.strip())
            quoted = _QUOTED.findall(value.replace("\n", " ")) if printed else []
            texts += [ast.literal_eval(text) for text in quoted] or [value]
        except (ValueError, SyntaxError):
            texts.append(value)
    if table.format in ("coco", "karpathy"):  # elsewhere a blank is a spare column or line
        return texts
    return [text for text in texts if text] or texts[:1]


def collect(table: RawTable, source: Source) -> Dataset:
    """One example for each photograph."""
    chosen, rows, count = table.fields, rows_of(table), 0
    dataset = Dataset(table.format, table.origin, files=[table.origin])
    roles = {"image": [chosen.image], "caption": chosen.captions, "split": [chosen.split]}
    dataset.fields = {k: ", ".join(".".join(f) for f in x if f) for k, x in roles.items() if x[0]}
    head = list(itertools.islice(rows, fields.SAMPLE))
    separator = _separator(table, [x for row in head for x in texts_in(row, table)], source)
    if any(1 < len(values_at(x.values, chosen.image)) == len(texts_in(x, table)) for x in head):
        log.warning(
            "%s: a row lists as many images as captions, and its first image gets them all. If "
            "each has its own, give each a row.",
            table.origin,
        )
    examples: dict[object, Example] = {}
    names = set()
    for row in itertools.chain(head, rows):
        (name, path), count = image_in(row, table), count + 1
        if not name:
            dataset.skipped.append(Skip(row.place, row.fault or "it names no image"))
            continue
        place = f"{table.origin}, {row.place or name}"
        split = split_named(first_at(row, chosen.split), place) or row.split
        key = count if row.id is not None else (path, split) if path else name
        if key not in examples:
            name = f"{row.place}/{name}" if path and name in names else name  # shards repeat names
            names.add(name)
            alias = None if (other := first_at(row, chosen.alias)) is None else id_key(other)
            image_id = name if row.id is None else row.id
            examples[key] = Example(image_id, name, path=path, alias=alias)
        (example := examples[key]).put_in(split, place)
        if fault := row.fault or fields.rejection(row.values):
            dataset.skipped.append(Skip(f"{name} ({row.place})", fault))
            continue
        texts, before = texts_in(row, table), len(example.captions)
        if separator:
            texts = [part for x in texts for part in str(x).split(separator) if part.strip()]
        if not texts and row.place:  # the row is there for its caption, so the lack is named
            texts = [""]
        for text in texts:
            bare = _PHRASE.sub(r"\1", text) if isinstance(text, str) else text
            dataset.add_caption(example, bare, row.place)
        if before > 1 and example.captions[before:] == example.captions[:before]:
            del example.captions[before:]  # each of its rows lists them all
    dataset.examples = list(examples.values())
    _warn_if_misread(dataset, count)
    return dataset


def _separator(table: RawTable, texts: list[Any], source: Source) -> str | None:
    """What joins several captions in one field, if most fields look joined."""
    if given := source.caption_separator:
        return {"none": None, "tab": "\t", "newline": "\n"}.get(given, given)
    for separator in (*SEPARATORS, *DOUBTFUL):
        parts = [[x for x in str(text).split(separator) if x.strip()] for text in texts]
        long = (all(len(x.split()) > 2 or not x.isascii() for x in p) for p in parts if len(p) > 1)
        if 2 * sum(long) > len(texts):
            word = {"\t": "tab", "\n": "newline"}.get(separator, repr(separator))
            advice = f"If they are several captions, give --caption-separator {word}"
            if separator in SEPARATORS:
                advice = "They were read as several. To keep them, give --caption-separator none"
            log.warning(
                "%s: most captions have parts joined by %r. %s.", table.origin, separator, advice
            )
            return separator if separator in SEPARATORS else None
    return None


def _warn_if_misread(dataset: Dataset, rows: int) -> None:
    """Data may really be like this, but more often the wrong field was read."""
    images, doubts = len(dataset.examples), []
    uses = Counter(text for example in dataset.examples for text in set(example.captions))
    for text, count in uses.most_common(1):
        if count > max(images / 2, 3):
            doubts.append((f"{count:,} of its {images:,} images share {text[:80]!r}", "caption"))
    if rows > images * min(images + 6, 100) > 0:
        doubts.append((f"its {rows:,} rows name only {images:,} images", "image"))
    sample = list(itertools.islice(uses, 1000))
    if 10 * len(marked := [x for x in sample if _MARKUP.search(unmarked(x))]) > len(sample):
        doubts.append((f"markup would count as words, as in {marked[0][:80]!r}", "caption"))
    for doubt, role in doubts:
        log.warning(
            "%s: %s. If %r is the wrong field, name the right one with --%s-column.",
            *(dataset.origin, doubt, dataset.fields[role], role),
        )

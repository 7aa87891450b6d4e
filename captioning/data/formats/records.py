"""Turns a table's rows into a data set, and warns if the result looks misread."""

import ast
import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from captioning.config.settings import Source
from captioning.data.dataset import Dataset, Example, Skip, id_key, split_named
from captioning.data.formats import fields, markup, separators
from captioning.data.formats.fields import Field, ImageFile, RawTable, Row, values_at
from captioning.data.tokenizers import unmarked
from captioning.system.console import log
from captioning.system.errors import CaptioningError

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.S)
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)+\]", re.S)
# A caption that was never turned back from vocabulary indices, such as "20 1 15" or "[20, 1, 15]".
_WORD_NUMBERS = re.compile(r"\s*+(?:\w++\()?\[*+\s*+-?\d++(?:[\s,\][]++-?\d++){2,}+[\s,\])]*+")


def rows_of(table: RawTable) -> Iterator[Row]:
    """Returns the table's rows. A row that lists several captioned images becomes one row each."""
    paths = [field[:-1] for field in (table.fields.image, *table.fields.captions)]

    def apart(values: dict[str, Any], shared: Field) -> Iterator[dict[str, Any]]:
        if not shared:
            yield values
            return
        inner = values.get(shared[0])
        for item in inner if isinstance(inner, list) and inner else [inner]:
            for part in apart(item if isinstance(item, dict) else {}, shared[1:]):
                yield values | {shared[0]: part}

    shared = tuple(os.path.commonprefix(paths))  # noqa: RUF071
    if not shared:
        return iter(table.rows)
    return (row._replace(values=x) for row in table.rows for x in apart(row.values, shared))


def first_at(row: Row, field: Field | None) -> Any:
    """Returns a field's first value, such as the first of a radiograph's two views, or None."""
    return next(iter(values_at(row.values, field)), None) if field else None


def image_in(row: Row, table: RawTable) -> tuple[str, Path | None]:
    """Returns a row's image name, or "" if it has none, and its file if that is already known."""
    image = first_at(row, table.fields.image)
    name, path = image if isinstance(image, ImageFile) else (image, None)
    name = "" if name is None else str(name).strip().replace("\\", "/")
    name = fields.NUMBERED.sub("", name) if fields.is_file_name(name) else name
    return name and posixpath.normpath(name), path


def texts_in(row: Row, table: RawTable) -> list[Any]:
    """Returns a row's captions without markup.

    A field may hold a list as Python or NumPy prints it, and then each item is a caption.
    """
    texts = []
    for value in (x for field in table.fields.captions for x in values_at(row.values, field)):
        try:
            printed = isinstance(value, str) and _PRINTED_LIST.fullmatch(value.strip())
            quoted = _QUOTED.findall(value.replace("\n", " ")) if printed else []
            texts += [ast.literal_eval(text) for text in quoted] or [value]
        except (ValueError, SyntaxError):
            texts.append(value)
    texts = [markup.plain_text(text) if isinstance(text, str) else text for text in texts]
    if table.format in ("coco", "karpathy"):  # here a blank is a fault, not a spare column
        return texts
    return [text for text in texts if text] or texts[:1]


def collect(table: RawTable, source: Source) -> Dataset:
    """Gathers the rows into a data set with one example for each photograph."""
    chosen, rows, count = table.fields, rows_of(table), 0
    dataset = Dataset(table.format, table.origin, files=[table.origin])
    roles = {"image": [chosen.image], "caption": chosen.captions, "split": [chosen.split]}
    dataset.fields = {k: ", ".join(".".join(f) for f in x if f) for k, x in roles.items() if x[0]}
    head = list(itertools.islice(rows, fields.SAMPLE))
    sample = [texts_in(row, table) for row in head]
    # Captions such as "12 7 45" may be meant, so naming their column lets them through.
    refuse_word_numbers(table.origin, sample, allow_text=bool(source.caption_column))
    strings = [text for texts in sample for text in texts if isinstance(text, str)]
    separator = separators.choose(table, strings, source.caption_separator)
    if any(1 < len(values_at(x.values, chosen.image)) == len(texts_in(x, table)) for x in head):
        log.warning(
            "%s: a row lists as many images as captions, and its first image gets all the "
            "captions. If each caption belongs to one image, give each image its own row.",
            table.origin,
        )
    examples: dict[object, Example] = {}
    names = set()
    for row in itertools.chain(head, rows):
        name, path = image_in(row, table)
        count += 1
        if not name:
            dataset.skipped.append(Skip(row.place, row.fault or "it names no image"))
            continue
        place = f"{table.origin}, {row.place or name}"
        split = split_named(first_at(row, chosen.split), place) or row.split
        key = count if row.id is not None else (path, split) if path else name
        if key not in examples:
            name = f"{row.place}/{name}" if path and name in names else name  # shards repeat names
            names.add(name)
            other_id = first_at(row, chosen.alias)
            alias = None if other_id is None else id_key(other_id)
            image_id = name if row.id is None else row.id
            examples[key] = Example(image_id, name, path=path, alias=alias)
        example = examples[key]
        example.put_in(split, place)
        fault = row.fault or fields.rejection(row.values)
        if fault:
            dataset.skipped.append(Skip(f"{name} ({row.place})", fault))
            continue
        texts, before = texts_in(row, table), len(example.captions)
        if separator:
            texts = [part for text in texts for part in separators.split(str(text), separator)]
        if not texts and row.place:  # a blank, so that the missing caption is reported
            texts = [""]
        for text in texts:
            dataset.add_caption(example, text, row.place)
        if before > 1 and example.captions[before:] == example.captions[:before]:
            del example.captions[before:]  # every row of this image repeats all its captions
    dataset.examples = list(examples.values())
    _warn_if_misread(dataset, count)
    return dataset


def are_word_numbers(texts: Sequence[Any]) -> bool:
    """Whether one image's captions are vocabulary indices, in a list or written out as text."""
    if len(texts) > 2 and all(isinstance(text, int | float) for text in texts):
        return True
    return any(isinstance(text, str) and _WORD_NUMBERS.fullmatch(text) for text in texts)


def refuse_word_numbers(origin: object, sample: Sequence[Sequence[Any]], allow_text: bool) -> None:
    """Raises if most images' captions are vocabulary indices, which would pass for words."""
    numeric = [texts for texts in sample if are_word_numbers(texts)]
    if 2 * len(numeric) <= len(sample):
        return
    is_text = isinstance(numeric[0][0], str)
    if not (is_text and allow_text):
        example = numeric[0][0] if is_text else str(list(numeric[0][:8]))
        raise CaptioningError(
            f"{origin}: the captions are word numbers, such as {example[:50]}, and not words. "
            "Turn them into text with the vocabulary that numbered them, and save them again."
        )


def _warn_if_misread(dataset: Dataset, rows: int) -> None:
    """Warns of data that may be right, but more often comes from reading the wrong field."""
    images, doubts = len(dataset.examples), []
    uses = Counter(text for example in dataset.examples for text in set(example.captions))
    for text, count in uses.most_common(1):
        if count > max(images / 2, 3):
            doubts.append((f"{count:,} of its {images:,} images share {text[:80]!r}", "caption"))
    if rows > images * min(images + 6, 100) > 0:
        doubts.append((f"its {rows:,} rows name only {images:,} images", "image"))
    sample = list(itertools.islice(uses, 1000))
    marked = [text for text in sample if markup.has_unknown_markup(unmarked(text))]
    if 10 * len(marked) > len(sample):
        doubts.append((f"markup would count as words, as in {marked[0][:80]!r}", "caption"))
    for doubt, role in doubts:
        log.warning(
            "%s: %s. If %r is the wrong field, name the right one with --%s-column.",
            *(dataset.origin, doubt, dataset.fields[role], role),
        )

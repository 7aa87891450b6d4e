"""Decides which fields of a table hold the image, the captions and the split.

A field is a path of keys into a row, such as ("sentences", "raw"). Where the path meets a list, it
continues into every item. For each role, a series of tests narrows down the fields that could
serve. If several are left, the user is asked to name one.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import regex

from captioning.config.settings import Source, Split, flag
from captioning.data.dataset import SPLIT_NAMES, ImageId
from captioning.data.images import is_image_name
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.system.files import MAX_DEPTH

Field = tuple[str, ...]

# These patterns are matched against a field's name, after `plain` has simplified it.
IMAGE = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|id)?s?|path")
ID = re.compile(r"(image|img|coco)id")
CAPTION = re.compile(r"captions?(text|txt|str)?\d*")
TEXT = re.compile(r"(text|txt|comment|sentence|description|alttext|raw|report|phrase)s?\d*")
PROMPT = re.compile(r"(prompt|question|query|instruction|input|prefix|task|system)s?")
TRUTH = re.compile(
    r"(ref(?!in)|gt|groundtruth|true|truth|human|target|gold|actual|answer|suffix).*"
)
RESULT = re.compile(
    r"(model|ai|machine)?(pred(icted|iction)?|gen(erated|eration)?|hyp(o|othes[ie]s)?|candidate"
    r"|output|response|(?<=.)(?=caption))s?(caption|text|sentence|str|answer)?s?\d*"
)
SPLIT = re.compile(r"(data)?(split|set|subset|partition)(name)?")
# Columns of an index of photographs. They hold text, but are read as captions only if asked.
NOT_CAPTION = re.compile(
    r"(image|photo|file)?(author|artist|creator|photographer|owner|user|annotator|credit|copyright"
    r"|attribution|licen[cs]e|rights|source|url|link|camera|lens|device|date|time|location|place"
    r"|city|country|address|album|collection|folder|category|class|tag|keyword|format|status"
    r"|note|remark)s?(name|type|model|taken)?"
)
UNREVIEWED = re.compile("predictions|drafts")  # machine-written, in Label Studio's export
EXTRAS = re.compile("error|sentence|top|words|unknown|alternatives")  # from our own output
# VizWiz flags its stock answer for unusable photographs, and spam. Label Studio flags skipped work.
REJECTED = frozenset(("is_precanned", "is_rejected", "was_cancelled"))
# These patterns are matched against a field's values.
ASKING = re.compile(r"(?is)(<image>|describe |write |please ).*|.*\?\s*")  # a prompt
CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z_])")  # a name such as SCAN_02
NUMBERED = re.compile(r"(?<=\w)(#[a-z]+)?#\d+\s*$")  # the #0 of Flickr's a.jpg#0
_SMALL_WORDS = frozenset(("a", "an", "the", "in", "on", "of", "at", "and", "with", "is", "are"))
SAMPLE, MAX_FIELDS = 200, 10_000


class Results(Source):
    """The settings for reading a model's captions. `caption_column` holds --results-column."""


class NotAnnotations(CaptioningError):
    """The file does not pair images with captions at all, so another file or sheet may be tried."""


class ImageFile(NamedTuple):
    """A photograph whose file is already known, as in an archive or beside a sidecar."""

    name: str
    path: Path


class Row(NamedTuple):
    """One row of a table, or one object of a JSON file."""

    place: str  # where it is in the file, for messages
    values: dict[str, Any]
    split: Split | None = None  # if its file, sheet or folder belongs to one split
    id: ImageId | None = None  # if the format numbers its images
    fault: str | None = None  # why it cannot be used


class Fields(NamedTuple):
    """The field that was chosen for each role."""

    image: Field = ("image",)
    captions: tuple[Field, ...] = (("caption",),)
    split: Field | None = None
    alias: Field | None = None  # another id, which results may use


class RawTable(NamedTuple):
    """The rows of a file in any format, and the fields to read from them."""

    format: str
    origin: Path
    rows: Iterable[Row]
    fields: Fields


def plain(key: object) -> str:
    """Returns a key's letters and digits in lower case, without a column number as in text#3."""
    return re.sub(r"#\d+$|[\W_]", "", str(key)).lower()


def named(pattern: re.Pattern[str], keys: Iterable[str]) -> bool:
    """Whether any of the keys, made `plain`, matches the pattern."""
    return any(pattern.fullmatch(plain(key)) for key in keys)


def rejection(entry: dict[str, Any]) -> str | None:
    """Returns the reason to skip an entry that its data set flags as bad, or else None."""
    flags = (key for key in REJECTED & entry.keys() if str(entry[key]).lower() in ("true", "1"))
    return next((f"its caption is flagged {key}" for key in flags), None)


def values_at(value: Any, field: Field, depth: int = 0) -> list[Any]:
    """Returns all the values in a field of a row, leaving out entries that are flagged as bad."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, list):
        if _is_tokenized(value):
            return [" ".join(value)]
        return [found for item in value for found in values_at(item, field, depth + 1)]
    if not isinstance(value, dict):
        return [] if value is None else [value]
    if not field or (depth and not REJECTED.isdisjoint(value) and rejection(value)):
        return []
    return values_at(value.get(field[0]), field[1:], depth + 1)


def _is_tokenized(items: list[Any]) -> bool:
    """Whether a list holds the words of one caption, as ["a", "dog", "runs"] does."""
    return (
        len(items) > 2
        and all(isinstance(item, str) and " " not in item for item in items)
        and not _SMALL_WORDS.isdisjoint(map(str.lower, items))
    )


def leaves(value: Any, field: Field = (), depth: int = 0) -> Iterator[tuple[Field, Any]]:
    """Yields each value in a row with its field. Only the first ten items of a list are visited."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, list):
        value = [" ".join(value)] if _is_tokenized(value) else value
        for item in value[:10] or [None]:
            yield from leaves(item, field, depth + 1)
    elif not isinstance(value, dict):
        yield field, value
    elif len(value) <= 100 or not field:  # the keys of a larger object are data, not fields
        for key, item in value.items():
            yield from leaves(item, (*field, key), depth + 1)


def is_file_name(value: Any) -> bool:
    return isinstance(value, str) and is_image_name(NUMBERED.sub("", value))


def is_text(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value)) and not is_file_name(value)


def is_prose(value: Any) -> bool:
    """Whether a value is text of several words, or in a script that may not use spaces."""
    return is_text(value) and (" " in value.strip() or not value.isascii())


def is_label(value: Any) -> bool:
    """Whether a value looks like a class or a name, such as "outdoor" or "Jane Doe"."""
    words = str(value).split()
    is_caseless = regex.search(r"\p{Lo}", str(value))  # as Chinese is, where this cannot be told
    is_name = len(words) < 5 and not any(word[0].islower() for word in words)
    return not is_caseless and (len(words) == 1 or is_name)


def is_named_as_captions(field: Field) -> bool:
    """Whether a field has a name such as caption, text or description."""
    keys = [*field, field[-1].rpartition(".")[2]]  # a WebDataset field may be called jpg.txt
    return named(CAPTION, keys) or named(TEXT, keys)


def sample_of(rows: Sequence[Any]) -> list[Any]:
    """Returns at most SAMPLE rows, evenly spaced."""
    return list(rows[:: len(rows) // SAMPLE + 1])


def narrow(candidates: Iterable[Any], *tests: Callable[[Any], object]) -> list[Any]:
    """Filters the candidates by each test in turn, skipping any test that none of them passes."""
    left = list(candidates)
    for test in tests:
        left = list(filter(test, left)) or left
    return left


def table_of(
    format: str, origin: Path, rows: list[Row], source: Source, default: Fields | None = None
) -> RawTable:
    """Chooses the fields to read from `rows`, and returns the table.

    The user's flags come first, and then the format's own `default` fields. Without either, the
    fields are chosen by their names and contents.
    """
    sample = _Sample(origin, rows, isinstance(source, Results))
    if not rows:
        fault = "holds no results" if sample.results else "names no image"
        raise NotAnnotations(f"{origin} {fault}. Add rows of image names and captions.")
    given = {"image": source.image_column, "caption": source.caption_column}
    given["split"] = None if source.split_column == "none" else source.split_column
    flagged = {role: sample.flagged(choice) if choice else [] for role, choice in given.items()}
    for role in given:
        if given[role] and not flagged[role]:
            if not default:
                raise sample.refusal(role, [])
            log.warning("--%s-column does nothing here: %s has no such field.", role, origin)
    split = next(iter(flagged["split"]), default.split if default else sample.split(rows))
    if default and not flagged["image"]:
        image = default.image
    else:
        image = sample.image(flagged["image"], [split, *flagged["caption"]])
    if default and not flagged["caption"]:
        captions = default.captions
    else:
        captions = sample.captions(flagged["caption"], [split, image])
    alias = None if default else sample.alias(image)
    chosen = Fields(image, captions, None if source.split_column == "none" else split, alias)
    return RawTable(format, origin, rows, chosen)


class _Sample:
    """The values of each field in a sample of rows, from which the fields' roles are judged.

    The sample has rows from all over the table, and the first row in which each key appears.
    """

    def __init__(self, origin: Path, rows: Sequence[Row], results: bool) -> None:
        self.origin, self.results = origin, results
        firsts = {key: row for row in rows[::-1] for key in row.values}
        if len(firsts) > MAX_FIELDS:
            raise CaptioningError(
                f"{origin} has over the limit of {MAX_FIELDS:,} fields. Use the same in each row."
            )
        self.values: dict[Field, list[Any]] = defaultdict(list)
        for row in {id(row): row for row in (*sample_of(rows), *firsts.values())}.values():
            for field, value in leaves(row.values):
                self.values[field] += [value] if value is not None and str(value).strip() else []
        for parent in {field[:n] for field in self.values for n in range(len(field))}:
            self.values.pop(parent, None)

    def mostly(self, test: Callable[[Any], object]) -> Callable[[Field], bool]:
        """Returns a test of whether over half of a field's values pass `test`."""
        return lambda f: 2 * sum(bool(test(x)) for x in self.values[f]) > len(self.values[f])

    def some(self, test: Callable[[Any], object]) -> Callable[[Field], bool]:
        """Returns a test of whether any of a field's values passes `test`."""
        return lambda field: any(map(test, self.values[field]))

    def varied(self, field: Field) -> bool:
        """Whether a field has more than one distinct value for every three values."""
        return 3 * len(set(map(str, self.values[field]))) > len(self.values[field])

    def holds_labels(self, field: Field) -> bool:
        """Whether a field holds classes or names, and is not called captions either."""
        if is_named_as_captions(field) or not plain(field[-1]):  # a blank name means no header
            return False
        is_short = self.mostly(lambda value: len(str(value).split()) < 4)(field)
        return self.mostly(is_label)(field) or (is_short and not self.varied(field))

    def refusal(self, role: str, found: Sequence[Field]) -> CaptioningError:
        """Returns the error to raise when no field, or several `found`, could fill a role."""
        role = "results" if self.results and role == "caption" else role
        listed = [(n, f) for n, f in enumerate(self.values, 1) if f in (found[:20] or [f])][:20]
        names = ", ".join(f"{n} {'.'.join(field)[:60]!r}" for n, field in listed)
        fault = "several columns could hold" if found else "no column holds"
        return (CaptioningError if found else NotAnnotations)(
            f"{self.origin}: {fault} the {role.rstrip('s')}s (columns: {names}). Name one with "
            f"{flag(role + '_column')}" + ("." if found else ", or add one.")
        )

    def flagged(self, choice: str) -> list[Field]:
        """Returns the fields that a flag's value names: a path, a column number or a last key.

        A path may start with the key that the rows are stored under, and may stop above the leaves.
        """
        found: list[Field] = []
        for path in (plain(choice), plain(choice.partition(".")[2]) or None):
            starts = ((f, f[: n + 1]) for f in self.values for n in range(len(f)))
            found = found or [f for f, start in starts if "".join(map(plain, start)) == path]
        numbered = [f for n, f in enumerate(self.values, 1) if str(n) == choice]
        return found or numbered or [f for f in self.values if plain(f[-1]) == plain(choice)]

    def split(self, rows: Sequence[Row]) -> Field | None:
        """Returns the field that holds the split, if there is one.

        A field called split is always taken. Another is taken only if its values are names of
        splits, and the files do not give the splits already.
        """
        found = [field for field in self.values if plain(field[-1]) == "split"]
        if not found and len({row.split for row in rows}) == 1:
            for field, values in self.values.items():
                known = [word for word in map(plain, values) if word in SPLIT_NAMES]
                clear = len(set(known)) > 1 and 2 * len(known) > len(values)
                found += [field] if clear or (known and named(SPLIT, field)) else []
        return None if self.results else min(found, key=len, default=None)

    def alias(self, image: Field) -> Field | None:
        """Returns a second field that identifies the image, such as an id beside its file name."""
        ids = [f for f in self.values if f != image and (named(ID, f[-1:]) or plain(f[-1]) == "id")]
        return min(ids, key=lambda f: (len(f), not named(ID, f[-1:])), default=None)

    def image(self, flagged: list[Field], taken: list[Any]) -> Field:
        """Returns the field that names the image, leaving out those `taken` by other roles.

        The strongest evidence is a stored file, then values that are file names, then the field's
        name.
        """
        stored, files = self.some(lambda x: isinstance(x, ImageFile)), self.mostly(is_file_name)
        coded = self.some(lambda x: CODE.match(str(x)))

        def has_image_key(field: Field) -> bool:
            return named(IMAGE, [field[-1], "".join(field[-2:]).removesuffix("url")])

        def possible(f: Field) -> bool:
            return stored(f) or files(f) or has_image_key(f) or not self.some(is_prose)(f)

        found = narrow(
            flagged or filter(possible, (field for field in self.values if field not in taken)),
            *(stored, files, has_image_key, self.values.get),
            lambda f: not self.mostly(lambda x: "://" in str(x))(f),
            lambda f: len(f) > 1 and any(f[0] == other[0] for other in taken[1:]),
            lambda f: len(f) == 1,
            lambda f: not has_image_key(f) and coded(f) and self.varied(f) and not self.results,
            lambda f: plain(f[-1]) == "id",
        )
        if len(found) != 1 and not (found and self.results):
            raise self.refusal("image", found)
        return found[0]

    def captions(self, flagged: list[Field], taken: list[Any]) -> tuple[Field, ...]:
        """Returns the captions' field, or a numbered series such as caption_1 and caption_2."""
        textual, prose = self.some(is_text), self.some(is_prose)
        free = [field for field in self.values if field not in taken]
        texts = flagged or [
            f for f in free if textual(f) or named(CAPTION, f) or named(TEXT, f[-1:])
        ]
        if not (flagged or self.results):
            texts = [f for f in texts if is_named_as_captions(f) or not named(NOT_CAPTION, f[-1:])]
        asking = self.mostly(lambda x: ASKING.fullmatch(str(x)))
        statements = {f for f in texts if prose(f) and not named(PROMPT, f) and not asking(f)}
        if statements:  # then any questions or prompts are not the captions
            texts = [f for f in texts if f in statements or not prose(f) or named(CAPTION, f)]
        of_results = (
            lambda f: not named(EXTRAS, f[:1]),
            lambda f: named(RESULT, f) and textual(f),
            lambda f: not named(TRUTH, f),
            lambda f: named(CAPTION, f[-1:]) or (prose(f) and self.varied(f)),
        )
        of_references = (
            lambda f: len(f) == 1 or not named(UNREVIEWED, f[:1]),
            lambda f: named(CAPTION, f[:1]) or (named(TEXT, f[:1]) and textual(f)),
            lambda f: named(CAPTION, f),
            textual,
            lambda f: named(CAPTION, f[-1:]) or named(TEXT, f[-1:]),
            lambda f: named(TRUTH, f) and prose(f),
            lambda f: plain(f[-1]) == "prompt",
        )
        found = narrow(texts, *(of_results if self.results else of_references), prose)
        if not (flagged or self.results) and all(map(self.holds_labels, found)):
            raise self.refusal("caption", [])
        stems = {field: "".join(map(plain, field)).rstrip("0123456789") for field in texts}
        if found and not (self.results or flagged) and len({stems[f] for f in found}) == 1:
            found = [f for f in texts if stems[f] == stems[found[0]] and plain(f[-1])] or found
        if len({stems[f] if plain(f[-1]) and not self.results else f for f in found}) != 1:
            raise self.refusal("caption", found)
        return tuple(found)

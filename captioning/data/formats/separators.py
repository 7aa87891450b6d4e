"""Decides whether one field holds several captions, and what joins them."""

import itertools
from collections import Counter
from collections.abc import Sequence

import regex

from captioning.data.formats.fields import RawTable
from captioning.system.console import log
from captioning.system.errors import CaptioningError

SEPARATORS = ("|||", "||", "|", "<sep>", "###")  # these do not occur in ordinary prose
PUNCTUATION = (";", "\t", " / ")  # these do, so they are never taken for separators unasked
NAMES = {"tab": "\t", "newline": "\n"}
STRAY_SHARE = 0.05  # of the fields; fewer line breaks than this are slips, as they are in COCO

_ARTICLES = ["a", "an", "the"]
_LINKS = "and or of in on at to by for from with near into is are while that its their"
_GRAMMAR = {*_ARTICLES, *_LINKS.split(), "there", "this", "has", "have", "not", "was", "some"}
_WORD = regex.compile(r"[\p{Han}\p{Thai}]{2}|[^\W\p{Han}\p{Thai}]{3,}")


def choose(table: RawTable, texts: Sequence[str], given: str | None) -> str | None:
    """Returns what joins the captions in a field, or None if each field is one caption.

    `texts` is a sample of the fields, and `given` is the value of --caption-separator.
    """
    if given:
        return None if given == "none" else NAMES.get(given, given)
    for separator in SEPARATORS:
        if 2 * len(_joined(texts, separator)) > len(texts):
            return _announced(table, separator)
    if _has_a_caption_on_each_line(table, texts):
        return _announced(table, "\n")
    for separator in PUNCTUATION:
        joined = _joined(texts, separator)
        if 2 * len(joined) > len(texts):
            if _restate_each_other(joined):
                raise _question(table, separator, joined[0])
            log.warning(
                "%s: most captions have parts joined by %r. If the parts are separate captions, "
                "give --caption-separator %s.",
                *(table.origin, separator, _as_flag(separator)),
            )
    return None


def split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _joined(texts: Sequence[str], separator: str) -> list[list[str]]:
    """Returns the parts of each text that splits into several, all long enough to be captions."""
    return [
        parts
        for parts in (split(text, separator) for text in texts)
        if len(parts) > 1 and all(len(part.split()) > 2 or not part.isascii() for part in parts)
    ]


def _has_a_caption_on_each_line(table: RawTable, texts: Sequence[str]) -> bool:
    """Tells lines that are captions from one caption that runs over several lines, or raises."""
    whole = [
        lines
        for lines in _joined(texts, "\n")
        if not all(itertools.starmap(_is_wrapped, itertools.pairwise(lines)))
    ]
    broken = sum(len(split(text, "\n")) > 1 for text in texts)
    # In these two formats each entry is meant to be one caption, so more evidence is needed.
    share = 0.5 if table.format in ("coco", "karpathy") else STRAY_SHARE
    if len(whole) <= share * len(texts) or 2 * len(whole) < broken:
        return False
    pairs = [pair for lines in whole for pair in itertools.pairwise(lines)]
    is_mostly_whole = 4 * sum(itertools.starmap(_is_wrapped, pairs)) < len(pairs)
    if not (is_mostly_whole and _restate_each_other(whole)):
        raise _question(table, "\n", whole[0])
    return True


def _is_wrapped(line: str, following: str) -> bool:
    """Whether the break between two lines falls inside a sentence."""
    last, first = line.split()[-1], following.split()[0]
    if last.endswith((".", "!", "?", "。")):
        return False
    if last.endswith((",", "-", ":")) or last.lower() in (*_ARTICLES, *_LINKS.split()):
        return True
    return first in _LINKS.split() or (line[0].isupper() and first[0].islower())


def _restate_each_other(joined: Sequence[list[str]]) -> bool:
    """Whether most parts share a word with another part of their field.

    Several captions of one picture name the same things. The sentences of one long caption
    mostly move on to other things.
    """
    restating = total = 0
    for parts in joined:
        words = [set(_WORD.findall(part.lower())) - _GRAMMAR for part in parts]
        uses = Counter(word for own in words for word in own)
        is_labelled = all(regex.match(r"[\w ]{1,30}: ", part) for part in parts)  # "Findings: "
        if not is_labelled:
            restating += sum(any(uses[word] > 1 for word in own) for own in words)
        total += len(parts)
    return 3 * restating > 2 * total


def _as_flag(separator: str) -> str:
    return next((name for name, text in NAMES.items() if text == separator), repr(separator))


def _announced(table: RawTable, separator: str) -> str:
    log.warning(
        "%s: captions have parts joined by %r, and each part was read as a caption. To keep them "
        "whole, give --caption-separator none.",
        *(table.origin, separator),
    )
    return separator


def _question(table: RawTable, separator: str, parts: list[str]) -> CaptioningError:
    return CaptioningError(
        f"{table.origin}: captions have parts joined by {separator!r}, as in "
        f"{separator.join(parts)[:160]!r}. If each part is a caption, give --caption-separator "
        f"{_as_flag(separator)}. If the parts make one caption, give --caption-separator none."
    )

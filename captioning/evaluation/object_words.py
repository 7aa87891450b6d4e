"""Which words name which kinds of object, by the rules of CHAIR (Rohrbach et al. 2018)."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_LINES = Path(__file__).with_name("synonyms.txt").read_text(encoding="utf-8").splitlines()
SYNONYMS = {names[0]: names for names in (x.split(", ") for x in _LINES if not x.startswith("#"))}
ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")
# Pairs that are read as one of their words: a baby elephant is no person.
READ_AS = {
    **{f"{age} {kind}": kind for age in ("baby", "adult") for kind in (*ANIMALS, "animal", "cub")},
    **{f"passenger {vehicle}": vehicle for vehicle in ("jet", "train")},
    "toilet seat": "toilet",
    "train track": "track",
}
PLURALS = (  # the first ending that fits
    *(("(?<!ober)man", "men"), ("child", "children"), ("goose", "geese"), ("mouse", "mice")),
    *(
        ("(?<=kni)fe|(?<=cal|hie)f", "ves"),
        ("(?<![aeiou])y", "ies"),
        ("(?:(?<=[sxz])|(?<=[cs]h))", "es"),
    ),
    ("", "s"),
)


class Mention(NamedTuple):
    position: int  # of its last word
    category: str


def plural(name: str) -> str:
    forms = (re.subn(f"(?:{ending})$", new, name, count=1) for ending, new in PLURALS)
    return next(form for form, fits in forms if fits)


class ObjectWords:
    """Finds the words of a caption that name one of some categories of object."""

    def __init__(self, categories: Iterable[str]) -> None:
        own = {name: kind for kind in categories for name in SYNONYMS.get(kind, [kind.lower()])}
        meanings = {pair: own.get(word) for pair, word in READ_AS.items()} | own
        self._meanings = {plural(name): kind for name, kind in meanings.items()} | meanings

    def find(self, words: Sequence[str]) -> list[Mention]:
        """The mentions in `words`. Two-word names are tried first, so a hot dog is not a dog."""
        mentions, position = [], 0
        has_toilet = not {"toilet", "toilets"}.isdisjoint(words)  # whose seat is no chair
        while position < len(words):
            name = " ".join(words[position : position + 2])
            if name not in self._meanings:
                name = words[position]
            position += name.count(" ") + 1
            category = self._meanings.get(name)
            if category and not (has_toilet and name in ("seat", "seats")):
                mentions.append(Mention(position - 1, category))
        return mentions

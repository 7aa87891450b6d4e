"""Captions as words, and words as ids."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import regex

from captioning.console import log
from captioning.tokens import END, SPECIALS, UNKNOWN

# Scripts that are written without spaces are split into characters, each with its marks.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]\p{M}*"
_CHARACTER = regex.compile(f"({_UNSPACED})")
_GAP = regex.compile(f"(?<={_UNSPACED}) (?={_UNSPACED})")
_WORD = regex.compile(r"[\p{L}\p{N}](?:.*[\p{L}\p{N}\p{M}])?")
_CLITICS = {"'s", "'m", "'d", "'re", "'ve", "'ll"}
_FUSED = {"cannot", "gimme", "gonna", "gotta", "lemme", "wanna"}
_TYPOGRAPHY = str.maketrans({"’": "'", "‘": "'", "—": " ", "–": " ", "…": " ", "\ufeff": " "})


def tokenize(caption: str) -> list[str]:
    """Lower-case Treebank tokens without punctuation, as the COCO scorer makes them."""
    return [word for chunk in caption.split() for word in _split(chunk)]


def has_words(caption: str) -> bool:
    return _WORD.search(caption) is not None


def detokenize(words: Iterable[str]) -> str:
    return _GAP.sub("", " ".join(words))


@functools.lru_cache(maxsize=200_000)
def _split(chunk: str) -> tuple[str, ...]:
    """The words in one run of non-spaces. The cache is what makes full COCO take seconds."""
    bare = chunk.lower().rstrip(".,")
    if bare.isascii() and bare.isalnum() and bare not in _FUSED:  # nltk would leave it whole
        return (bare,)
    chunk = unicodedata.normalize("NFC", chunk.lower()).translate(_TYPOGRAPHY)
    words = []
    for token in _treebank()(_CHARACTER.sub(r" \1 ", chunk)):
        if token in _CLITICS:
            words.append(token)
        elif word := _WORD.search(token):
            words.append(word[0])
    return tuple(words)


@functools.cache
def _treebank() -> Callable[[str], list[str]]:
    from nltk.tokenize import NLTKWordTokenizer  # takes seconds, and is not always needed

    return NLTKWordTokenizer().tokenize


class Vocabulary:
    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(dict.fromkeys([*SPECIALS, *words]))
        self._ids = {word: number for number, word in enumerate(self.words)}

    @classmethod
    def build(cls, captions: Iterable[str], min_count: int, limit: int) -> "Vocabulary":
        counts = Counter(word for caption in captions for word in tokenize(caption))
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        kept = [word for word in ranked if counts[word] >= min_count]
        if not kept:
            log.warning(
                "No word is seen %d times, so --min-count would empty the vocabulary. "
                "Keeping every word.",
                min_count,
            )
            kept = ranked
        elif (lost := 1 - sum(counts[word] for word in kept) / counts.total()) > 0.25:
            log.warning(
                "--min-count %d makes %.0f%% of the training words unknown. Try a lower one.",
                *(min_count, 100 * lost),
            )
        return cls(kept[:limit])

    def __len__(self) -> int:
        return len(self.words)

    def split(self, text: str) -> list[str]:
        return tokenize(text)

    def unknown(self, words: Iterable[str]) -> list[str]:
        return [word for word in dict.fromkeys(words) if word not in self._ids]

    def encode(self, words: Sequence[str], limit: int) -> list[int]:
        """At most `limit` ids. A caption that is cut gets no end token, as it did not end there."""
        return [*(self._ids.get(word, UNKNOWN) for word in words[:limit]), END][:limit]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.words[number] for number in ids if number >= len(SPECIALS)]

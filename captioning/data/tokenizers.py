"""Captions as words, the way the COCO scorer's Penn Treebank tokeniser makes them."""

import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterable

import regex

from captioning.config.options import Tokenizer
from captioning.system.console import log

# Scripts that are written without spaces. Each character comes with its marks.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]\p{M}*"
_CHARACTER, _RUN = regex.compile(f"({_UNSPACED})"), regex.compile(f"(?:{_UNSPACED})+")
_GAP = regex.compile(f"(?<={_UNSPACED}) (?={_UNSPACED})")
_WORD = regex.compile(r"[\p{L}\p{N}](?:.*[\p{L}\p{N}\p{M}])?")
_CLITICS = {"'s", "'m", "'d", "'re", "'ve", "'ll"}
_FUSED = {"cannot", "gimme", "gonna", "gotta", "lemme", "wanna"}
_TYPOGRAPHY = str.maketrans({"’": "'", "‘": "'", "—": " ", "–": " ", "…": " ", "\ufeff": " "})
# The scorer counts brackets and symbols as words. AT&T, #tag and black/white are one word each.
_SYMBOL = regex.compile(
    r"<(?P<word>\w+)>|(?P<word>[A-Z]+(?:[&+][A-Z]+)+|[#@][A-Za-z_]+)"
    r"|(?P<word>[][(){}<>%&#@*+=~^|\\°\p{Sc}]|(?<!\w)/|/(?!\w))"
)
_FULL_WIDTH = regex.compile("[，。、；：！？（）「」『』《》]")
# Other programs wrap their captions in these.
_OPENER = regex.compile(
    r"\s*(?:(?:startseq\b|<(?:start|s|sos|bos|\|startoftext\|)>|\[(?:start|cls|bos)\])\s*)+",
    regex.I,
)
_CLOSER = regex.compile(
    r"(?r)(?:(?:\bendseq|<(?:end|/s|eos|pad|\|endoftext\|)>|\[(?:end|sep|eos|pad)\])[\s.]*)+",
    regex.I,
)
SAMPLE = 2000  # captions, by which a data set is judged


def tokenize(caption: str, tokenizer: Tokenizer = "characters") -> list[str]:
    """In lower case, and without punctuation."""
    if tokenizer == "v1":
        return [word for chunk in caption.split() for word in _words(chunk, True)]
    by_character = tokenizer == "characters"
    return [word for chunk in unmarked(caption).split() for word in _split(chunk, by_character)]


def detokenize(words: Iterable[str], tokenizer: Tokenizer = "characters") -> str:
    return " ".join(words) if tokenizer == "spaces" else _GAP.sub("", " ".join(words))


def unmarked(caption: str) -> str:
    """Without markers of its start and end, such as startseq and <end>."""
    if opener := _OPENER.match(caption):
        caption = caption[opener.end() :]
    return caption[: closer.start()] if (closer := _CLOSER.match(caption)) else caption


def has_words(caption: str) -> bool:
    return _WORD.search(caption) is not None


def suited_to(captions: Iterable[str]) -> Tokenizer:
    """`spaces` where Chinese or the like is already cut into words: short runs, spaced apart."""
    sample = " . ".join(itertools.islice(captions, SAMPLE))
    spaced = 2 * len(_GAP.findall(sample)) > len(_RUN.findall(sample))
    return "spaces" if spaced and has_short_runs([sample]) else "characters"


def has_short_runs(captions: Iterable[str]) -> bool:
    """Whether the runs of such a script are, on average, no longer than words are."""
    runs = _RUN.findall(sample := " ".join(itertools.islice(captions, SAMPLE)))
    longest = 8 if regex.search(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]", sample) else 3
    return sum(map(len, runs)) <= longest * len(runs)


def announce(captions: Iterable[str], tokenizer: Tokenizer) -> None:
    """Say what will be done to these captions, where it is more than one would assume."""
    sample = list(itertools.islice(captions, SAMPLE))
    if tokenizer != "v1" and any(unmarked(caption) != caption for caption in sample):
        log.info("Markers such as startseq and <end> are not words, and are left out.")
    if tokenizer == "spaces":
        log.info("Tokenizer: spaces, so words are as given. --tokenizer characters splits them.")
    elif any(map(_RUN.search, sample)):
        log.info(
            "Tokenizer: characters, so each character of a script like Chinese is a word. "
            "--tokenizer spaces keeps words that are already spaced apart."
        )


@functools.lru_cache(maxsize=200_000)
def _split(chunk: str, by_character: bool) -> tuple[str, ...]:
    """The words in one run of non-spaces. The cache is what makes full COCO take seconds."""
    chunk = _FULL_WIDTH.sub(" ", chunk.replace("&amp;", "&"))
    words, start = [], 0
    for symbol in _SYMBOL.finditer(chunk):
        words += [*_words(chunk[start : symbol.start()], by_character), symbol["word"].lower()]
        start = symbol.end()
    return (*words, *_words(chunk[start:], by_character))


def _words(chunk: str, by_character: bool) -> list[str]:
    bare = chunk.lower().rstrip(".,")
    if not bare or (bare.isascii() and bare.isalnum() and bare not in _FUSED):
        return [bare] if bare else []  # nltk would leave it whole
    chunk = unicodedata.normalize("NFC", chunk.lower()).translate(_TYPOGRAPHY)
    words = []
    for token in _treebank()(_CHARACTER.sub(r" \1 ", chunk) if by_character else chunk):
        if token in _CLITICS:
            words.append(token)
        elif word := _WORD.search(token):
            words.append(word[0])
    return words


@functools.cache
def _treebank() -> Callable[[str], list[str]]:
    from nltk.tokenize import NLTKWordTokenizer  # takes seconds, and is not always needed

    return NLTKWordTokenizer().tokenize

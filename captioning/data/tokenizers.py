"""Splits captions into words, as the COCO scorer's Penn Treebank tokeniser does, and joins them."""

import functools
import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import regex

from captioning.config.settings import Tokenizer
from captioning.data.sentences import STOPS, split_sentences
from captioning.system.console import log

# Scripts that are written without spaces. A character includes its combining marks.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]\p{M}*"
_CHARACTER, _RUN = regex.compile(f"({_UNSPACED})"), regex.compile(f"(?:{_UNSPACED})+")
_GAP = regex.compile(f"(?<={_UNSPACED}) (?={_UNSPACED})")
_WORD = regex.compile(r"(?:-?\.?(?=\d))?[\p{L}\p{N}](?:.*[\p{L}\p{N}\p{M}])?")  # even -.5
_MINUS = regex.compile(r"−|^–(?=\d)")
_AFTER_STOP = regex.compile(r"(?<= \L<stops> ).", stops=STOPS)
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
# A space that the tokeniser adds: before a clitic or a closing symbol, or after an opening one.
_NO_SPACE = regex.compile(
    r" (?=(?:'(?:s|m|d|re|ve|ll)|n't|[])}%°,.!?؟।。！？])(?: |$))|(?<=[(\[{\p{Sc}。！？]) "
)
_INNER_WORD = regex.compile(r"(?<=[\w,;][ \t]+)\p{L}[\w&-]*")
_FULL_STOPS = [
    (regex.compile(r"\L<stops>", stops=STOPS), ""),
    (regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"), "。"),
    (regex.compile(r"[\p{Devanagari}\p{Bengali}]"), "।"),
    (regex.compile(r"[^\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"), "."),
]
SAMPLE = 2000  # how many captions or images are looked at to choose settings for a data set


def tokenize(caption: str, tokenizer: Tokenizer = "characters") -> list[str]:
    """Returns the words that are scored: lower case and, except under `spaces`, no punctuation."""
    if tokenizer == "spaces":
        return unicodedata.normalize("NFC", unmarked(caption).lower()).split()
    by_character = tokenizer == "characters"
    return [word for chunk in unmarked(caption).split() for word in _split(chunk, by_character)]


def tokenize_with_stops(caption: str, tokenizer: Tokenizer = "characters") -> list[str]:
    """Returns the words that a model learns: those of `tokenize`, and a stop between sentences."""
    if tokenizer == "spaces":
        return tokenize(caption, tokenizer)
    words: list[str] = []
    for stop, text in split_sentences(caption):
        own = tokenize(text, tokenizer)
        words += [stop, *own] if words and own else own
    return words


def scored(words: Iterable[str], tokenizer: Tokenizer) -> list[str]:
    """Returns a model's words without the stops between sentences, which are not scored."""
    return [word for word in words if tokenizer == "spaces" or word not in STOPS]


def detokenize(words: Iterable[str], tokenizer: Tokenizer = "characters") -> str:
    """Joins words with spaces, except between the characters of a script such as Chinese."""
    text = " ".join(words)
    return text if tokenizer in ("segmented", "spaces") else _GAP.sub("", text)


def sentence(words: Iterable[str], spellings: Mapping[str, str]) -> str:
    """Writes words as a person would: "joe 's dog . it runs" becomes "Joe's dog. It runs."

    `spellings` gives the words that have capitals of their own, as `usual_spellings` finds them.
    """
    text = " ".join(spellings.get(word, word) for word in words)
    text = _GAP.sub("", _NO_SPACE.sub("", _AFTER_STOP.sub(lambda first: first[0].title(), text)))
    return text[:1].title() + text[1:] + full_stop(text)


def full_stop(text: str) -> str:
    """Returns the full stop of the script that `text` ends in. Thai and Lao have none."""
    return next((stop for script, stop in _FULL_STOPS if script.search(text[-1:])), "")


def usual_spellings(captions: Iterable[str]) -> dict[str, str]:
    """Returns the words that mostly have capitals inside a sentence, as in {"tv": "TV"}."""
    counts = Counter(form for caption in captions for form in _INNER_WORD.findall(caption))
    commonest: dict[str, str] = {}
    for form, count in counts.most_common():
        if count > counts[form.lower()]:
            commonest.setdefault(form.lower(), form)
    return commonest


def unmarked(caption: str) -> str:
    """Returns the caption without markers of its start and end, such as startseq and <end>."""
    opener = _OPENER.match(caption)
    if opener:
        caption = caption[opener.end() :]
    closer = _CLOSER.match(caption)
    return caption[: closer.start()] if closer else caption


def has_words(caption: str) -> bool:
    return _WORD.search(caption) is not None


def suited_to(captions: Iterable[str]) -> Tokenizer:
    """Returns the tokenizer that suits the captions.

    That is `segmented` if they are in a script such as Chinese and already have spaces between
    their words, and otherwise `characters`.
    """
    sample = " . ".join(itertools.islice(captions, SAMPLE))
    spaced = 2 * len(_GAP.findall(sample)) > len(_RUN.findall(sample))
    return "segmented" if spaced and has_short_runs([sample]) else "characters"


def has_short_runs(captions: Iterable[str]) -> bool:
    """Whether, in scripts such as Chinese, the text between spaces is about as short as words."""
    sample = " ".join(itertools.islice(captions, SAMPLE))
    runs = _RUN.findall(sample)
    longest = 8 if regex.search(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]", sample) else 3
    return sum(map(len, runs)) <= longest * len(runs)


def announce(captions: Iterable[str], tokenizer: Tokenizer) -> None:
    """Logs how the captions will be split, if that could surprise the user."""
    sample = list(itertools.islice(captions, SAMPLE))
    if any(unmarked(caption) != caption for caption in sample):
        log.info("Markers such as startseq and <end> are not words, and are left out.")
    if tokenizer == "spaces":
        log.info("Tokenizer: spaces, so words are as given, and punctuation counts.")
    elif tokenizer == "segmented":
        log.info("Tokenizer: segmented, so words stay whole. --tokenizer characters splits them.")
    elif any(map(_RUN.search, sample)):
        log.info(
            "Tokenizer: characters, so each character of a script like Chinese is a word. "
            "--tokenizer segmented keeps words that are already spaced apart."
        )


@functools.lru_cache(maxsize=200_000)
def _split(chunk: str, by_character: bool) -> tuple[str, ...]:
    """Returns the words in a text without spaces. With the cache, all COCO takes seconds."""
    chunk = _FULL_WIDTH.sub(" ", chunk.replace("&amp;", "&"))
    words, start = [], 0
    for symbol in _SYMBOL.finditer(chunk):
        words += treebank_words(chunk[start : symbol.start()], by_character)
        words.append(symbol["word"].lower())
        start = symbol.end()
    return (*words, *treebank_words(chunk[start:], by_character))


def treebank_words(chunk: str, by_character: bool) -> list[str]:
    """Splits a piece of text with nltk's Treebank tokeniser, and drops the punctuation."""
    bare = chunk.lower().rstrip(".,")
    if not bare or (bare.isascii() and bare.isalnum() and bare not in _FUSED):
        return [bare] if bare else []  # nltk would leave it whole
    chunk = unicodedata.normalize("NFC", _MINUS.sub("-", chunk.lower())).translate(_TYPOGRAPHY)
    words = []
    for token in _treebank()(_CHARACTER.sub(r" \1 ", chunk) if by_character else chunk):
        if token in _CLITICS:
            words.append(token)
        elif word := _WORD.search(token):
            words.append(word[0])
    return words


@functools.cache
def _treebank() -> Callable[[str], list[str]]:
    from nltk.tokenize import NLTKWordTokenizer  # slow to import, and not always needed

    return NLTKWordTokenizer().tokenize

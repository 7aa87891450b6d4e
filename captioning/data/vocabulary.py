"""Words as ids, and the four tokens that are not words."""

from collections import Counter
from collections.abc import Iterable, Sequence

from captioning.config.settings import Tokenizer
from captioning.data.tokenizers import STOPS, tokenize_with_stops
from captioning.system.console import log

PAD, START, END, UNKNOWN = range(4)
SPECIALS = ("<pad>", "<start>", "<end>", "<unk>")


class Vocabulary:
    def __init__(self, words: Iterable[str], tokenizer: Tokenizer = "characters") -> None:
        self.words, self.tokenizer = list(dict.fromkeys([*SPECIALS, *words])), tokenizer
        self._ids = {word: number for number, word in enumerate(self.words)}

    @classmethod
    def build(
        cls,
        captions: Iterable[str],
        min_count: int,
        limit: int,
        tokenizer: Tokenizer = "characters",
    ) -> "Vocabulary":
        counts = Counter(word for text in captions for word in tokenize_with_stops(text, tokenizer))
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
        return cls(kept[:limit], tokenizer)

    def __len__(self) -> int:
        return len(self.words)

    def split(self, text: str) -> list[str]:
        """A stop that the vocabulary lacks is left out, and not read as an unknown word."""
        words = tokenize_with_stops(text, self.tokenizer)
        return [word for word in words if word in self._ids or word not in STOPS]

    def unknown(self, words: Iterable[str]) -> list[str]:
        return [word for word in dict.fromkeys(words) if word not in self._ids]

    def ids(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in words]

    def encode(self, words: Sequence[str], limit: int) -> list[int]:
        """With the end token, unless the caption is cut at `limit` words and so does not end."""
        return self.ids(words[:limit]) + [END] * (len(words) <= limit)

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.words[number] for number in ids if number >= len(SPECIALS)]

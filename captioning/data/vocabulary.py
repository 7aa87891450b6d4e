"""The vocabulary, which turns words into token ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence

from captioning.config.settings import Tokenizer
from captioning.data.tokenizers import STOPS, tokenize_with_stops
from captioning.system.console import log

PAD, START, END, UNKNOWN = range(4)
SPECIALS = ("<pad>", "<start>", "<end>", "<unk>")


class Vocabulary:
    """A model's words. The four special tokens come first, and a word's position is its id."""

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
        """Keeps the `limit` commonest words, of those that are seen at least `min_count` times."""
        counts = Counter(word for text in captions for word in tokenize_with_stops(text, tokenizer))
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        kept = [word for word in ranked if counts[word] >= min_count]
        lost = 1 - sum(counts[word] for word in kept) / max(counts.total(), 1)
        if not kept:
            log.warning(
                "No word is seen %d times, so --min-count would empty the vocabulary. "
                "Keeping every word.",
                min_count,
            )
            kept = ranked
        elif lost > 0.25:
            log.warning(
                "--min-count %d makes %.0f%% of the training words unknown. Try a lower one.",
                *(min_count, 100 * lost),
            )
        return cls(kept[:limit], tokenizer)

    def __len__(self) -> int:
        return len(self.words)

    def split(self, text: str) -> list[str]:
        """Tokenizes a caption. A stop that the vocabulary lacks is dropped rather than unknown."""
        words = tokenize_with_stops(text, self.tokenizer)
        return [word for word in words if word in self._ids or word not in STOPS]

    def unknown(self, words: Iterable[str]) -> list[str]:
        """Returns the distinct words that the vocabulary lacks."""
        return [word for word in dict.fromkeys(words) if word not in self._ids]

    def ids(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in words]

    def encode(self, words: Sequence[str], limit: int) -> list[int]:
        """Returns the ids and the end token. A caption cut at `limit` words gets no end token."""
        return self.ids(words[:limit]) + [END] * (len(words) <= limit)

    def decode(self, ids: Iterable[int]) -> list[str]:
        """Returns the words for these ids, without the special tokens."""
        return [self.words[number] for number in ids if number >= len(SPECIALS)]

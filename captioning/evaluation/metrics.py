"""BLEU, ROUGE-L and CIDEr-D as the COCO scorer defines them, x100 and with no Java."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse

Words = Sequence[str]

METRICS = {
    **{f"bleu{n}": f"BLEU-{n}" for n in (1, 2, 3, 4)},
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
    "meteor": "METEOR",
}
# What is tallied per image. Sums of these give any subset's scores, and so a bootstrap's.
MATCHED, PROPOSED, LENGTH, REFERENCE_LENGTH, ROUGE, CIDER = slice(0, 4), slice(4, 8), 4, 8, 9, 10


class References:
    """The references of some images, prepared once. CIDEr's weights come from these alone."""

    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        self.words = references
        self._ids: dict[str, int] = defaultdict(itertools.count(1).__next__)
        flat = [words for image in references for words in image]
        self._each = np.array([len(image) for image in references])
        self._image = np.repeat(np.arange(len(references)), self._each)  # of each reference
        self._lengths = np.array([len(words) for words in flat])
        self._orders = [_Order(*grams, self._image) for grams in self._grams(flat)]

    def tally(self, captions: Sequence[Words]) -> np.ndarray:
        """(images, 11), for one caption per image."""
        lengths = np.array([len(words) for words in captions])
        grams = list(self._grams(captions))
        matched = [order.matches(*own) for order, own in zip(self._orders, grams, strict=True)]
        proposed = [np.maximum(0, lengths - n) for n in range(4)]
        cider = self._cider(np.arange(len(captions)), grams, lengths)
        closest, rouge = [], []
        for words, image in zip(captions, self.words, strict=True):
            closest.append(min((abs(len(other) - len(words)), len(other)) for other in image)[1])
            rouge.append(_rouge_l(words, image))
        return np.column_stack([*matched, *proposed, closest, rouge, cider])

    def cider(self, images: np.ndarray, captions: Sequence[Words]) -> np.ndarray:
        """Of any captions, each of the image with that number, in a time that they alone decide."""
        return self._cider(images, self._grams(captions), np.array([len(c) for c in captions]))

    def _cider(
        self,
        images: np.ndarray,
        grams: Iterable[tuple[np.ndarray, np.ndarray]],
        lengths: np.ndarray,
    ) -> np.ndarray:
        each = self._each[images]
        caption = np.repeat(np.arange(len(images)), each)  # of each pair with a reference
        within = np.arange(len(caption)) - (each.cumsum() - each)[caption]
        reference = np.searchsorted(self._image, images)[caption] + within
        cosines = [
            order.cosines(*own, caption, reference)
            for order, own in zip(self._orders, grams, strict=True)
        ]
        closeness = np.exp(-((lengths[caption] - self._lengths[reference]) ** 2) / (2 * 6**2))
        return 10 * np.bincount(caption, np.mean(cosines, axis=0) * closeness) / each

    def _grams(self, sentences: Sequence[Words]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For n from 1 to 4, each n-gram's sentence and its 64-bit hash."""
        ids = np.array([self._ids[word] for words in sentences for word in words], np.uint64)
        sentence = np.repeat(np.arange(len(sentences)), [len(words) for words in sentences])
        hashes = ids
        for n in range(4):
            whole = sentence[n:] == sentence[: len(hashes)]
            yield sentence[n:][whole], hashes[whole]
            hashes = hashes[:-1] * np.uint64(0x9E3779B97F4A7C15) + ids[n + 1 :]


class _Order:
    """The references' n-grams of one length, as a sparse matrix of counts."""

    def __init__(self, sentence: np.ndarray, hashes: np.ndarray, image: np.ndarray) -> None:
        self.image, self.images = image, image[-1] + 1
        self.grams, column = np.unique(hashes, return_inverse=True)
        self.counts = _counted(sentence, column, (len(image), len(self.grams)))
        in_images = _counted(image[sentence], column, (self.images, len(self.grams)))
        self.squared_weights = np.log(self.images / np.bincount(in_images.indices)) ** 2
        self.norms = np.sqrt(self.counts.power(2) @ self.squared_weights)

    def matches(self, sentence: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """BLEU's clipped matches, for one caption of each image."""
        counts = self._known(sentence, hashes, self.images)
        clipped = counts[self.image].minimum(self.counts)
        matched = np.zeros(self.images)
        for level in range(int(clipped.data.max(initial=0))):  # the most in any one reference
            rows, columns = (clipped > level).nonzero()
            matched += np.diff(_counted(self.image[rows], columns, counts.shape).indptr)
        return matched

    def cosines(
        self, sentence: np.ndarray, hashes: np.ndarray, caption: np.ndarray, reference: np.ndarray
    ) -> np.ndarray:
        """CIDEr-D's clipped cosine, for each pair of a caption and a reference."""
        counts, references = self._known(sentence, hashes, caption[-1] + 1), self.counts[reference]
        dots = counts[caption].minimum(references).multiply(references) @ self.squared_weights
        # An n-gram that no reference has counts in the caption's norm too, at the highest weight.
        grams, column = np.unique(hashes, return_inverse=True)
        place, known = self._places(grams)
        squared_weights = np.full(len(grams), np.log(self.images) ** 2)
        squared_weights[known] = self.squared_weights[place[known]]
        squares = _counted(sentence, column, (caption[-1] + 1, len(grams))).power(2)
        norms = np.sqrt(squares @ squared_weights)[caption] * self.norms[reference]
        return dots / np.where(norms > 0, norms, 1)

    def _places(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each n-gram's column, and whether it has one."""
        place = np.searchsorted(self.grams, hashes)
        known = place < len(self.grams)
        known[known] = self.grams[place[known]] == hashes[known]
        return place, known

    def _known(self, sentence: np.ndarray, hashes: np.ndarray, count: int) -> sparse.csr_array:
        place, known = self._places(hashes)
        return _counted(sentence[known], place[known], (count, len(self.grams)))


def _counted(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape).tocsr()


def scores(tallies: np.ndarray) -> dict[str, np.ndarray]:
    """Corpus scores from tallies averaged over images, (..., 11) -> (...)."""
    precision = tallies[..., MATCHED] / np.maximum(tallies[..., PROPOSED], 1e-12)
    ratio = tallies[..., REFERENCE_LENGTH] / np.maximum(tallies[..., LENGTH], 1e-12)
    brevity = np.exp(np.minimum(0, 1 - ratio))
    result = {f"bleu{n}": brevity * precision[..., :n].prod(-1) ** (1 / n) for n in (1, 2, 3, 4)}
    result |= {"rouge_l": tallies[..., ROUGE], "cider": tallies[..., CIDER]}
    return {name: 100 * value for name, value in result.items()}


def summarise(tallies: np.ndarray) -> dict[str, float]:
    return {name: float(value) for name, value in scores(tallies.mean(0)).items()}


def _rouge_l(words: Words, references: Sequence[Words], beta: float = 1.2) -> float:
    precision = recall = 0.0
    for reference, common in zip(references, _longest_common(words, references), strict=True):
        if common:
            precision = max(precision, common / len(words))
            recall = max(recall, common / len(reference))
    return (1 + beta**2) * precision * recall / (recall + beta**2 * precision) if recall else 0.0


def _longest_common(words: Words, references: Sequence[Words]) -> Iterator[int]:
    """The length of the longest common subsequence with each reference.

    Along a row of the usual table, the length rises by one or stays. So a row is one integer, with
    bit i clear where it rises at word i, and a sum's carries make the next row. The table itself
    takes twice as long.
    """
    places: dict[str, int] = {}  # a word -> a bit for each place that it has
    for index, word in enumerate(words):
        places[word] = places.get(word, 0) | 1 << index
    flat = (1 << len(words)) - 1
    for reference in references:
        row = flat
        for word in reference:
            if word in places:
                hits = row & places[word]
                row = ((row + hits) | (row - hits)) & flat
        yield len(words) - row.bit_count()

"""Computes BLEU, ROUGE-L and CIDEr-D as the COCO scorer defines them, times 100, without Java."""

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
# The columns of an image's tallies. Their mean over any images gives those images' scores, which
# is what a bootstrap needs.
MATCHED, PROPOSED, LENGTH, REFERENCE_LENGTH, ROUGE, CIDER = slice(0, 4), slice(4, 8), 4, 8, 9, 10


class References:
    """The reference captions of some images, prepared once for scoring many times.

    CIDEr weights each n-gram by how rare it is among these images.
    """

    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        self.words = references
        self._ids: dict[str, int] = defaultdict(itertools.count(1).__next__)
        flat = [words for image in references for words in image]
        self._each = np.array([len(image) for image in references])
        self._image = np.repeat(np.arange(len(references)), self._each)  # each reference's image
        self._lengths = np.array([len(words) for words in flat])
        self._orders = [_Order(*grams, self._image) for grams in self._grams(flat)]

    def tally(self, captions: Sequence[Words]) -> np.ndarray:
        """Returns the counts that the scores are made from, given one caption for each image.

        The shape is (images, 11). The constants at the top of this file name the columns.
        """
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
        """Returns the CIDEr of each caption, where caption i describes image number `images[i]`.

        The time depends on the number of captions, not of references, so it can serve as a reward.
        """
        return self._cider(images, self._grams(captions), np.array([len(c) for c in captions]))

    def _cider(
        self,
        images: np.ndarray,
        grams: Iterable[tuple[np.ndarray, np.ndarray]],
        lengths: np.ndarray,
    ) -> np.ndarray:
        each = self._each[images]
        caption = np.repeat(np.arange(len(images)), each)  # the caption in each pair
        within = np.arange(len(caption)) - (each.cumsum() - each)[caption]
        reference = np.searchsorted(self._image, images)[caption] + within
        cosines = [
            order.cosines(*own, caption, reference)
            for order, own in zip(self._orders, grams, strict=True)
        ]
        closeness = np.exp(-((lengths[caption] - self._lengths[reference]) ** 2) / (2 * 6**2))
        return 10 * np.bincount(caption, np.mean(cosines, axis=0) * closeness) / each

    def _grams(self, sentences: Sequence[Words]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, for n from 1 to 4, the sentence number and a 64-bit hash of every n-gram."""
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
        """Returns BLEU's clipped count of matching n-grams, given one caption for each image."""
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
        """Returns CIDEr-D's clipped cosine for each pair of a caption and a reference."""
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
        """Returns each n-gram's column, and whether the references have that n-gram at all."""
        place = np.searchsorted(self.grams, hashes)
        known = place < len(self.grams)
        known[known] = self.grams[place[known]] == hashes[known]
        return place, known

    def _known(self, sentence: np.ndarray, hashes: np.ndarray, count: int) -> sparse.csr_array:
        """Counts, for each of `count` sentences, the n-grams that the references also have."""
        place, known = self._places(hashes)
        return _counted(sentence[known], place[known], (count, len(self.grams)))


def _counted(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Returns a sparse matrix of how often each (row, column) pair occurs."""
    return sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape).tocsr()


def scores(tallies: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each metric from tallies that are averaged over images: (..., 11) -> (...)."""
    precision = tallies[..., MATCHED] / np.maximum(tallies[..., PROPOSED], 1e-12)
    ratio = tallies[..., REFERENCE_LENGTH] / np.maximum(tallies[..., LENGTH], 1e-12)
    brevity = np.exp(np.minimum(0, 1 - ratio))
    result = {f"bleu{n}": brevity * precision[..., :n].prod(-1) ** (1 / n) for n in (1, 2, 3, 4)}
    result |= {"rouge_l": tallies[..., ROUGE], "cider": tallies[..., CIDER]}
    return {name: 100 * value for name, value in result.items()}


def summarise(tallies: np.ndarray) -> dict[str, float]:
    """Returns the scores of a whole set of images from their tallies."""
    return {name: float(value) for name, value in scores(tallies.mean(0)).items()}


def _rouge_l(words: Words, references: Sequence[Words], beta: float = 1.2) -> float:
    precision = recall = 0.0
    for reference, common in zip(references, _longest_common(words, references), strict=True):
        if common:
            precision = max(precision, common / len(words))
            recall = max(recall, common / len(reference))
    return (1 + beta**2) * precision * recall / (recall + beta**2 * precision) if recall else 0.0


def _longest_common(words: Words, references: Sequence[Words]) -> Iterator[int]:
    """Yields the length of the longest common subsequence of `words` and each reference.

    This is the bit-parallel form of the usual dynamic programme, and takes half the time. Along a
    row of its table, the length either rises by one or stays the same. So a row fits in one
    integer, whose bit i is 0 where the length rises at word i, and one addition gives the next row.
    """
    places: dict[str, int] = {}  # for each word, a bit is set at each of its positions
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

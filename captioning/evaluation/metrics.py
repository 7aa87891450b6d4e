"""BLEU, ROUGE-L and CIDEr-D as the COCO scorer defines them, x100 and with no Java."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

Words = Sequence[str]
Gram = tuple[str, ...]

METRICS = {
    **{f"bleu{n}": f"BLEU-{n}" for n in (1, 2, 3, 4)},
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
    "meteor": "METEOR",
}
# What is tallied per image. Sums of these give any subset's scores, and so a bootstrap's.
MATCHED, PROPOSED, LENGTH, REFERENCE_LENGTH, ROUGE, CIDER = slice(0, 4), slice(4, 8), 4, 8, 9, 10


def _grams(words: Words) -> Counter[Gram]:
    b, c, d = words[1:], words[2:], words[3:]
    shifts = ((words,), (words, b), (words, b, c), (words, b, c, d))
    return Counter([gram for shift in shifts for gram in zip(*shift, strict=False)])


class References:
    """The references of some images, prepared once. CIDEr's weights come from these alone."""

    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        self.words = references
        self._grams = [[_grams(words) for words in image] for image in references]
        images = Counter(gram for image in self._grams for gram in set().union(*image))
        self._unseen = math.log(len(references)) ** 2
        squares = {n: math.log(len(references) / n) ** 2 for n in set(images.values())}
        self._squared_weight = {gram: squares[count] for gram, count in images.items()}
        self._norms = [[self._norm(grams) for grams in image] for image in self._grams]

    def tally(self, captions: Sequence[Words]) -> np.ndarray:
        """(images, 11), for one caption per image."""
        assert len(captions) == len(self.words)
        return np.array([self._tally(image, words) for image, words in enumerate(captions)], float)

    def _tally(self, image: int, words: Words) -> list[float]:
        grams, references = _grams(words), self.words[image]
        norms = self._norm(grams)
        most: dict[Gram, int] = {}
        cider = 0.0
        for other, other_grams, other_norms in zip(
            references, self._grams[image], self._norms[image], strict=True
        ):
            dots = [0.0] * 4
            for gram in grams.keys() & other_grams.keys():
                clipped = min(grams[gram], other_grams[gram])
                most[gram] = max(most.get(gram, 0), clipped)
                dots[len(gram) - 1] += clipped * other_grams[gram] * self._squared_weight[gram]
            cosines = sum(
                d / (a * b) for d, a, b in zip(dots, norms, other_norms, strict=True) if d
            )
            cider += cosines * math.exp(-((len(words) - len(other)) ** 2) / (2 * 6**2))
        matched = [
            sum(count for gram, count in most.items() if len(gram) == n) for n in (1, 2, 3, 4)
        ]
        proposed = [max(0, len(words) - n) for n in range(4)]
        closest = min(map(len, references), key=lambda length: (abs(length - len(words)), length))
        cider = round(10 * cider / 4 / len(references), 10)  # the order of a set must not show
        return [*matched, *proposed, closest, _rouge_l(words, references), cider]

    def _norm(self, grams: Counter[Gram]) -> list[float]:
        squares = [0.0] * 4
        for gram, count in grams.items():
            squares[len(gram) - 1] += count * count * self._squared_weight.get(gram, self._unseen)
        return [math.sqrt(square) for square in squares]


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
    """Longest common subsequences, a row of the table at a time in the bits of one integer."""
    places: dict[str, int] = {}
    for index, word in enumerate(words):
        places[word] = places.get(word, 0) | 1 << index
    ones = (1 << len(words)) - 1
    precision = recall = 0.0
    for reference in references:
        row = ones
        for word in reference:
            if hits := row & places.get(word, 0):
                row = ((row + hits) | (row - hits)) & ones
        if common := len(words) - row.bit_count():
            precision = max(precision, common / len(words))
            recall = max(recall, common / len(reference))
    return (1 + beta**2) * precision * recall / (recall + beta**2 * precision) if recall else 0.0

"""The ban on repeated phrases in beam search."""

import pytest

from captioning.model.attention.readouts import Expected
from tests.model.test_generate import captions, with_fixed_words
from tests.support import search, small_batch


@pytest.mark.parametrize(("size", "longest"), [(1, 3), (2, 10)])
def test_the_search_can_forbid_a_repeated_phrase(size, longest):
    """Three words allow three phrases of one word, and nine of two."""
    decoder = with_fixed_words([0, 0, -50, 0, 1, 2, 0])
    trace = search(decoder, small_batch()[0], Expected(), 30, 12, 1, size)
    for *words, _ in captions(trace):
        phrases = [tuple(words[n : n + size]) for n in range(len(words) - size + 1)]
        assert len(set(phrases)) == len(phrases) and len(words) <= longest
    assert max(map(len, captions(trace))) > 3

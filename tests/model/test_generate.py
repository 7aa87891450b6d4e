import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from captioning import CaptioningError
from captioning.data.vocabulary import END, PAD, START, UNKNOWN
from captioning.model.attention.readouts import Expected, Marginal, Pick, Readout, find_readout
from captioning.model.generate import penalised_log_prob
from captioning.model.teacher_forcing import pad
from tests.support import DECODERS, EXAMPLES, search, small_batch, small_model, teacher_force

expected = Expected()


def captions(trace, image=0):
    return [
        tokens[mask].tolist()
        for tokens, mask in zip(trace.tokens[image], trace.mask[image], strict=True)
        if mask.any()
    ]


@given(
    seed=st.integers(0, 10**6),
    beam=st.integers(1, 12),
    words=st.integers(5, 9),
    limit=st.integers(1, 7),
    readout=st.sampled_from(["expected", "argmax"]),
    penalty=st.sampled_from([0, 0.7, 1]),
    kind=st.sampled_from(DECODERS + EXAMPLES),
    sentinel=st.booleans(),
)
def test_results_are_distinct_sorted_and_replayable(
    seed, beam, words, limit, readout, penalty, kind, sentinel
):
    torch.manual_seed(seed)
    _, decoder = small_model(words=words, window="local-m", side=3, decoder=kind, sentinel=sentinel)
    decoder.output.weight.data *= 5
    features = torch.rand(7, 9, 6, dtype=torch.float64) ** 4
    found = search(decoder, features, find_readout(readout), beam, limit, penalty)
    replayed = teacher_force(decoder, features, found.tokens, find_readout(readout))
    assert_close(found, replayed._replace(hidden=None))
    scores = penalised_log_prob(found, penalty)
    for image in range(7):
        own = captions(found, image)
        assert len(set(map(tuple, own))) == len(own) > 0
        ranks = [(caption[-1] == END, scores[image, n]) for n, caption in enumerate(own)]
        assert ranks == sorted(ranks, reverse=True)
    alone = search(decoder, features[6:], find_readout(readout), beam, limit, penalty)
    assert captions(alone) == captions(found, 6)


def test_a_beam_of_one_is_greedy():
    _, decoder = small_model()
    decoder.output.weight.data *= 5
    features, greedy = small_batch()[0][:1], []
    while len(greedy) < 8 and END not in greedy:
        options = [*range(4, 9), *[END] * bool(greedy)]
        trace = teacher_force(decoder, features, pad([[[*greedy, o] for o in options]]), expected)
        greedy.append(options[trace.log_prob[0, :, -1].argmax()])
    assert captions(search(decoder, features, expected, 1, 8, 1)) == [greedy]


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_beam_is_exhaustive(penalty):
    _, decoder = small_model(words=7)
    features = small_batch()[0][:1]
    every = [[*words, END] for n in (1, 2, 3) for words in itertools.product((4, 5, 6), repeat=n)]
    totals = teacher_force(decoder, features, pad([every]), expected).log_prob.sum(-1)[0]
    ranked = sorted(every, key=lambda c: -totals[every.index(c)] / len(c) ** penalty)
    found = captions(search(decoder, features, expected, 200, 4, penalty))
    assert [caption for caption in found if caption in every] == ranked


def with_fixed_words(logits):
    _, decoder = small_model(words=len(logits))
    decoder.output.weight.data.zero_()
    decoder.output.bias.data = torch.tensor(logits, dtype=torch.float64)
    return decoder


def test_a_model_that_never_ends_gives_its_best_unfinished_caption():
    trace = search(with_fixed_words([0, 0, -50, 0, 1, 2, 0]), small_batch()[0], expected, 3, 5, 1)
    assert captions(trace)[0] == [5] * 5
    assert_close(trace.weights[0, 0, :5].sum(-1), torch.ones(5).double())


def test_a_caption_of_exactly_the_limit_ends():
    _, decoder = small_model()
    decoder.output.register_forward_hook(
        lambda layer, inputs, logits: next(script).expand_as(logits) + 0
    )
    script = iter(20 * torch.eye(9).double()[[4, 5, 6, END]])
    assert captions(search(decoder, small_batch()[0], expected, 2, 3, 1))[0] == [4, 5, 6, END]


def test_special_tokens_never_appear():
    trace = search(with_fixed_words([9, 9, 1, 9, 0, 0]), small_batch()[0], expected, 3, 5, 1)
    assert not {PAD, START, UNKNOWN} & set(trace.tokens[trace.mask].tolist())
    assert len(captions(trace)) == 3 and all(caption[0] != END for caption in captions(trace))


def test_the_length_penalty_decides():
    decoder = with_fixed_words([-50, -50, 0, -50, 2])
    short, long = (
        captions(search(decoder, small_batch()[0], expected, 3, 9, p))[0] for p in (0, 1)
    )
    assert (short, long) == ([4, END], [4, 4, END])


@pytest.mark.parametrize("sentinel", [False, True])
def test_the_marginal_is_the_sum_over_the_cells(sentinel):
    class Cell(Readout):
        def __init__(self, cell):
            self.cell = cell

        def __call__(self, log_alpha, position):
            return Pick.one_cell(torch.full_like(position, self.cell), log_alpha)

    _, decoder = small_model("hard", sentinel=sentinel)
    decoder.output.weight.data *= 4
    features, tokens = small_batch()
    traces = [decoder(features, tokens, Cell(cell)) for cell in range(4 + sentinel)]
    joint = torch.stack([trace.log_pick + trace.log_prob for trace in traces])
    found = decoder(features, tokens, Marginal())
    torch.testing.assert_close(found.log_prob, joint.logsumexp(0) * found.mask)


def test_search_by_the_marginal_finds_the_likeliest_caption():
    _, decoder = small_model("hard", words=6)
    decoder.output.weight.data *= 4
    features = small_batch()[0]
    every = [[*words, END] for n in (1, 2, 3) for words in itertools.product((4, 5), repeat=n)]
    table = decoder.cell_log_probs(features, pad([every] * 3))
    totals = ((table.log_alpha + table.log_prob).logsumexp(-1) * table.mask).sum(-1)
    found = search(decoder, features, Marginal(), 40, 4, 0)
    torch.testing.assert_close(found.log_prob[:, 0].sum(-1), totals.amax(1))


def test_the_marginal_needs_the_votes_decoder():
    with pytest.raises(CaptioningError, match="which Xu does not give"):
        small_model("hard", decoder="xu")[1](*small_batch(), Marginal())

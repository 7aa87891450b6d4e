import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from captioning import CaptioningError
from captioning.data.vocabulary import END, UNKNOWN
from captioning.encoders.tiles import grid_boxes
from captioning.inference.request import Request, checked_region
from captioning.model.attention.readouts import Expected, find_readout
from captioning.model.generate import beam_search
from captioning.model.teacher_forcing import pad
from tests.inference.test_attribution import PHOTO, untrained
from tests.support import DECODERS, EXAMPLES, search, small_model, teacher_force


@pytest.mark.parametrize("decoder", DECODERS + EXAMPLES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"intra": True}, {"window": "local-m"}, {"attention": "none"}, {"sentinel": True}],
)
def test_a_hidden_cell_changes_nothing(decoder, settings):
    _, model = small_model(side=3, decoder=decoder, **settings)
    features, other = torch.rand(2, 2, 9, 6, dtype=torch.float64)
    visible = torch.arange(9) >= 7
    other[:, visible] = features[:, visible]
    first, second = (
        search(model, x, Expected(), 3, 5, 0.5, visible=visible) for x in (features, other)
    )
    assert_close(first.log_prob, second.log_prob)
    assert first.weights[..., :7].max() == 0
    assert_close(model(other, first.tokens, visible=visible).log_prob, first.log_prob)
    free = (search(model, x, Expected(), 3, 5, 0.5).log_prob.sum() for x in (features, other))
    assert next(free) != next(free)


@pytest.mark.parametrize("decoder", DECODERS + EXAMPLES)
def test_a_prefix_gets_the_best_of_all_its_endings(decoder):
    _, model = small_model(words=7, decoder=decoder)
    features, prefix = torch.rand(1, 4, 6, dtype=torch.float64), [5, UNKNOWN]
    endings = [e for n in range(3) for e in itertools.product((4, 5, 6), repeat=n)]
    every = pad([[[*prefix, *ending, END] for ending in endings]])
    totals = teacher_force(model, features, every, Expected()).log_prob.sum(-1)[0]
    found = search(model, features, Expected(), 50, 5, 0, prefix=prefix)
    assert_close(found.log_prob.sum(-1)[0, : len(endings)], totals.sort(descending=True).values)


@pytest.mark.parametrize("decoder", DECODERS + EXAMPLES)
def test_a_greedy_word_is_the_first_of_its_alternatives_even_with_sampled_cells(decoder):
    _, model = small_model(decoder=decoder)
    features = torch.rand(4, 4, 6, dtype=torch.float64) ** 4
    model.output.bias.data[END] = -9
    sample = find_readout("sample")
    found, tokens, log_probs, _ = beam_search(model, features, sample, 1, 4, 0, alternatives=3)
    assert torch.equal(tokens[..., :4, 0], found.tokens[..., :4])
    assert_close(log_probs[..., :4, 0], found.log_prob[..., :4])


@pytest.mark.parametrize(
    ("region", "cells"),
    [
        ((0, 0, 1, 1), range(8)),
        ("0,0.5,0.5,1", [4, 5]),
        ((0.76, 0.1, 0.77, 0.11), [3]),
        ((0.2, 0, 0.7, 0.5), [1, 2]),
    ],
)
def test_the_cells_of_a_region(region, cells):
    visible = Request(1, "expected", region=checked_region(region)).visible(grid_boxes(2, 4))
    assert visible.nonzero()[:, 0].tolist() == list(cells)


@pytest.mark.parametrize(
    "region", ["1,2", (0, 0, 0, 1), (0, 0, 200, 100), "a,b,c,d", 3, "nan,0,1,1"]
)
def test_a_bad_region_is_explained(region):
    with pytest.raises(CaptioningError, match="lower left quarter"):
        checked_region(region)


def test_each_image_may_have_its_own_visible_cells():
    _, model = small_model(intra=True)
    features, tokens = torch.rand(2, 4, 6, dtype=torch.float64), pad([[[4, END]], [[5, END]]])
    visible = torch.tensor([[True, True, False, False], [False, True, True, True]])
    alone = [model(features[[b]], tokens[[b]], visible=visible[b]).log_prob for b in range(2)]
    assert_close(model(features, tokens, visible=visible).log_prob, torch.cat(alone))


def fond_of_horses(words=300, **settings):
    """It would write horse, and then its near twin horses, for ever. w0 is its commonest word."""
    model = untrained(words=[*(f"w{n}" for n in range(words)), "horse", "horses"], **settings)
    output = model.decoder.output
    output.weight.data[-1] = 0.9 * output.weight.data[-2]
    output.bias.data[[END, *model.vocabulary.ids(["w0", "horse", "horses"])]] = torch.tensor(
        [-20.0, 10, 16, 14]
    )
    return model


def horses(caption):
    return sum(word.startswith("horse") for word in caption.words[:10])


@pytest.mark.parametrize("decoder", DECODERS + EXAMPLES)
def test_a_steered_caption_names_a_thing_once_and_keeps_its_probabilities(decoder):
    model, region = fond_of_horses(decoder=decoder), (0, 0, 0.5, 0.5)
    steered = model.caption(PHOTO, region=region)
    assert horses(steered) == 1 < horses(model.caption(PHOTO))
    assert steered.words.count("w0") > 1
    led = model.explain(PHOTO, steered.text, region=region)
    np.testing.assert_allclose(steered.word_log_probs, led.word_log_probs, atol=1e-4)


def test_when_a_steered_caption_may_repeat_a_word():
    model, region = fond_of_horses(), (0, 0, 0.5, 0.5)
    assert horses(model.caption(PHOTO, region=region, prefix="horse horse")) == 2
    assert horses(model.caption(PHOTO, region=region, no_repeat=0)) == 10
    assert model.caption(PHOTO, region=(0, 0, 1, 1)).words == model.caption(PHOTO).words
    assert horses(fond_of_horses(words=20).caption(PHOTO, region=region)) > 1

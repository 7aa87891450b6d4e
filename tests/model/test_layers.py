import pytest
import torch
from torch.testing import assert_close

from captioning.model.dropout import SharedDropout
from captioning.model.softmax import pair_log_probs, word_log_probs
from tests.support import small_batch, small_model


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_dropout_has_its_rate_keeps_the_mean_and_shares_masks():
    with (dropout := SharedDropout(0.3)).shared(samples=2):
        dropped = dropout(torch.ones(1, 600, 333))[0]
    assert_close((dropped == 0).float().mean(), torch.tensor(0.3), atol=0.01, rtol=0)
    assert_close(dropped.mean(), torch.tensor(1.0), atol=0.01, rtol=0)
    assert torch.equal(dropped[0::2], dropped[1::2])
    assert not torch.equal(dropped[0], dropped[2])
    assert dropout.eval()(torch.ones(9, 9)).eq(1).all()


def test_the_cells_votes_are_dropped_out_in_training_alone():
    _, decoder = small_model(dropout=0.25, hidden_size=512)
    features = small_batch()[0]
    dropped, whole = (decoder.train(mode).prepare(features).values for mode in (True, False))
    assert (dropped == 0).double().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_close(dropped[dropped != 0], whole[dropped != 0] / 0.75)


def test_pair_log_probs_are_those_of_every_sum():
    (g, u), targets = doubles((2, 3, 7), (2, 5, 7)), torch.tensor([[0, 6, 2], [2, 3, 3]])
    every = (9 * g[:, :, None] + 9 * u[:, None]).log_softmax(-1)
    chosen = every.gather(-1, targets[..., None, None].expand(-1, -1, 5, 1))[..., 0]
    assert_close(pair_log_probs(9 * g, 9 * u, targets), (chosen, every.mean(-1)))


@pytest.mark.parametrize("function", [word_log_probs, pair_log_probs])
def test_the_written_gradients_are_the_slopes_and_can_be_differentiated_again(function):
    (g, u), targets = doubles((2, 3, 7), (2, 5, 7)), torch.tensor([[0, 6, 2], [2, 3, 3]])
    logits = (g,) if function is word_log_probs else (g, u)
    assert torch.autograd.gradcheck(
        lambda *x: function(*x, targets), logits, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda *x: function(*x, targets), logits)


def test_word_log_probs_are_the_softmaxs_even_for_huge_logits():
    logits, targets = 500 * torch.randn(4, 7), torch.tensor([0, 6, 2, 2])
    every = logits.log_softmax(-1)
    assert_close(word_log_probs(logits, targets), (every[range(4), targets], every.mean(-1)))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.4, 0.95])
def test_dropout_treats_all_places_alike_and_follows_the_seed(p):
    """Eight places share each 64-bit random number, whose sign bit must be random too."""
    dropout, ones = SharedDropout(p), torch.ones(100_000, 8)
    torch.manual_seed(0)
    dropped = dropout(ones)
    assert_close((dropped == 0).float().mean(0), torch.full((8,), p), atol=0.008, rtol=0)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), dropped)

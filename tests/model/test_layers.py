import pytest
import torch
from torch.testing import assert_close

from captioning.model.decoder import SharedDropout
from captioning.model.votes import pair_log_probs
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

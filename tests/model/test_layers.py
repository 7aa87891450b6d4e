import pytest
import torch
from torch.testing import assert_close

from captioning.model import layers
from captioning.model.votes import pair_log_probs
from tests.support import small_batch, small_model


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_dropout_has_its_rate_keeps_the_mean_and_shares_masks():
    with layers.shared_dropout(dropout := layers.Dropout(0.3), copies=2):
        dropped = dropout(torch.ones(600, 333))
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


def test_the_linear_layers_own_backward():
    assert torch.autograd.gradcheck(layers._OneDnnLinear.apply, doubles((5, 4), (7, 4), 7))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gives_torchs_products(monkeypatch):
    monkeypatch.setattr(layers, "prefers_onednn", lambda: True)
    monkeypatch.setattr(layers, "LARGE", 0)
    layer, x = layers.Linear(40, 70), torch.randn(3, 5, 40, requires_grad=True)
    ours, theirs = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    inputs = x, layer.weight, layer.bias
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, theirs)))

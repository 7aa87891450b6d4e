import pytest
import torch
from torch.func import functional_call
from torch.testing import assert_close

from captioning.model import output, products
from captioning.model.layers import Dropout, LoopLinear
from captioning.model.output import Output, _LogProbs


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_dropout_has_its_rate_keeps_the_mean_and_shares_masks():
    dropped = Dropout(0.3)(torch.ones(600, 333), copies=2)
    assert_close((dropped == 0).float().mean(), torch.tensor(0.3), atol=0.01, rtol=0)
    assert_close(dropped.mean(), torch.tensor(1.0), atol=0.01, rtol=0)
    assert torch.equal(dropped[0::2], dropped[1::2])
    assert not torch.equal(dropped[0], dropped[2])
    assert Dropout(0.3).eval()(torch.ones(9, 9)).eq(1).all()


def test_loop_linear_backward():
    class Loop(LoopLinear):
        def forward(self, x, rows):
            rows, layer = self.unroll(rows)
            first = (rows[:2] + layer(x)).tanh()
            return first, rows[2:3] + layer(first[:1])  # the last row is filler

    loop = Loop(3, 3)
    assert torch.autograd.gradcheck(
        lambda w, *inputs: functional_call(loop, {"weight": w}, inputs),
        doubles((3, 3), (2, 3), (4, 3)),
    )


@pytest.mark.parametrize("block", [1, 15, 10**6])
def test_output_log_probs_and_their_backward(block, monkeypatch):
    monkeypatch.setattr(output, "CPU_BLOCK", block)
    layer, x, targets = Output(4, 7), torch.randn(5, 4), torch.tensor([0, 6, 2, 2, 3])
    expected = layer(x).log_softmax(-1)
    assert_close(layer.log_probs(x, targets), (expected[range(5), targets], expected.mean(1)))
    assert torch.autograd.gradcheck(_LogProbs.apply, [*doubles((5, 4), (7, 4), 7), targets])


def test_log_probs_of_sums_are_those_of_every_pair():
    layer, targets = Output(4, 7).double(), torch.tensor([[0, 6, 2], [2, 3, 3]])
    x, y = doubles((2, 3, 4), (2, 5, 4))
    every = layer(9 * x[:, :, None] + 9 * y[:, None]).log_softmax(-1)
    chosen = every.gather(-1, targets[..., None, None].expand(-1, -1, 5, 1))[..., 0]
    assert_close(layer.log_probs_of_sums(9 * x, 9 * y, targets), (chosen, every.mean(-1)))
    assert torch.autograd.gradcheck(lambda x, y: layer.log_probs_of_sums(x, y, targets), (x, y))


def test_the_linear_layers_own_backward():
    assert torch.autograd.gradcheck(products._Linear.apply, doubles((5, 4), (7, 4), 7))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gives_torchs_products(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "LARGE", 0)
    layer, x = products.Linear(40, 70), torch.randn(3, 5, 40, requires_grad=True)
    ours, theirs = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    inputs = x, layer.weight, layer.bias
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, theirs)))

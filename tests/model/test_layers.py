import torch
from torch.func import functional_call
from torch.testing import assert_close

from captioning.model.layers import Dropout, LoopLinear, Output, _LogProbs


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
        def forward(self, x):
            layer = self.unroll() if torch.is_grad_enabled() else super().forward
            return layer(layer(layer(x).tanh())[:1].tanh())

    loop = Loop(3, 3)
    inputs = doubles((3, 3), (2, 2, 3))
    assert torch.autograd.gradcheck(lambda w, x: functional_call(loop, {"weight": w}, x), inputs)


def test_output_log_probs_and_their_backward():
    layer, x, targets = Output(4, 7), torch.randn(5, 4), torch.tensor([0, 6, 2, 2, 3])
    expected = layer(x).log_softmax(-1)
    assert_close(layer.log_probs(x, targets), (expected[range(5), targets], expected.mean(1)))
    assert torch.autograd.gradcheck(_LogProbs.apply, [*doubles((5, 4), (7, 4), 7), targets])

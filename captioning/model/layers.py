"""Two ordinary layers, written for speed. Each is tested against its textbook form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from captioning.model.products import Linear, linear, product


class Dropout(nn.Module):
    """Dropout that can give runs of `copies` adjacent rows one mask.

    One 64-bit draw decides four elements. On a CPU, a draw for each costs more than the layers
    around it.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, copies: int = 1) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        groups = x.unflatten(0, (-1, copies))
        kept = _coins(groups[:, :1], 1 - self.rate)
        return (groups * kept.mul_(1 / (1 - self.rate))).view_as(x)


def _coins(like: Tensor, chance: float) -> Tensor:
    """Ones with the given chance, and else zeros."""
    if not like.is_cpu:  # a GPU draws cheaply, and MPS has no 64-bit draws
        return like.new_empty(like.shape).bernoulli_(chance)
    bits = like.new_empty((like.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: like.numel()].view(like.shape)
    return draws.ge_(min(round((1 - chance) * 2**16), 2**16 - 1) - 2**15).to(like.dtype)


class LoopLinear(Linear):
    """A linear layer for use inside the word loop.

    Autograd would form a whole weight gradient for every word and add them up. But the layer's
    outputs are only ever added to rows that are known before the loop, so the gradient of those
    rows is also theirs, and the weight's gradient is one large product after the loop.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def unroll(self, rows: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """`rows` (R, outputs) to use from here on, and the layer as a function.

        The caller adds the function's results, in order, one to each row from the first on.
        """
        inputs: list[Tensor] = []
        weight = self.weight.detach().to(rows.dtype)

        def layer(x: Tensor) -> Tensor:
            x = x.to(weight.dtype)
            inputs.append(x.detach().flatten(0, -2))
            return linear(x, weight)

        return _WeightGradient.apply(rows, self.weight, inputs), layer


class _WeightGradient(torch.autograd.Function):
    """The identity on `rows`. Going back changes no state, so it may be done again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, inputs: list[Tensor]) -> Tensor:
        ctx.inputs = inputs
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        unused = grad.new_zeros(len(grad) - sum(map(len, ctx.inputs)), ctx.inputs[0].shape[1])
        return grad, product(grad.T, torch.cat([*ctx.inputs, unused])), None

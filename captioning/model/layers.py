"""Three ordinary layers, written for speed. Each is tested against its textbook form."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

Tape = list[tuple[Tensor, Tensor]]  # each use's input, and its output's gradient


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
        count = x.numel() // copies
        bits = x.new_empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[:count].view_as(groups[:, :1])
        kept = draws.ge_(round(self.rate * 2**16) - 2**15).to(x.dtype)
        return (groups * kept.mul_(1 / (1 - self.rate))).view_as(x)


class LoopLinear(nn.Linear):
    """A linear layer for use inside the word loop.

    Autograd would form a whole weight gradient for every word and add them up. This layer notes
    each word's input and output gradient, and forms it once, in one large product.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def unroll(self) -> Callable[[Tensor], Tensor]:
        """The layer as a function, for the words of one batch."""
        if not (torch.is_grad_enabled() and self.weight.is_cpu):  # a GPU gains nothing by it
            return self
        tape: Tape = []
        weight = _SumOverUses.apply(self.weight, tape)
        return lambda x: _Use.apply(x, weight, tape)


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tape: Tape) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tape = tape
        return (weight @ x.flatten(0, -2).T).T.unflatten(0, x.shape[:-1])  # faster in MKL

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        ctx.tape.append((x.detach().flatten(0, -2).to(weight), grad.flatten(0, -2).to(weight)))
        return grad.to(weight) @ weight, None, None


class _SumOverUses(torch.autograd.Function):
    """The identity. Autograd reaches its backward after those of all the uses."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tape: Tape) -> Tensor:
        ctx.tape = tape
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        if not ctx.tape:
            return None, None
        inputs, grads = (torch.cat(column) for column in zip(*ctx.tape, strict=True))
        ctx.tape.clear()
        return grads.T @ inputs, None


class Output(nn.Linear):
    """The map to the vocabulary's logits."""

    def log_probs(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Of ``log_softmax(self(x))`` (R, V): the targets' entries, and each row's mean.

        The means are for label smoothing. Autograd would make six (R, V) tensors on the way there
        and back; this makes one.
        """
        return _LogProbs.apply(x, self.weight, self.bias, targets)


class _LogProbs(torch.autograd.Function):
    """``log p_j = logit_j - log Z``, whose derivative by ``logit_k`` is ``[j = k] - p_k``."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = (weight @ x.T).to(weight.dtype).add_(bias[:, None])  # (V, R): faster in MKL
        centroid, highest = weight.mean(0), logits.amax(0)
        logits -= highest
        target = logits.gather(0, targets[None])[0]
        mean = (x * centroid).sum(1) + bias.mean() - highest
        odds = logits.exp_()
        z = odds.sum(0)
        ctx.save_for_backward(x, weight, targets, odds, z, centroid)
        ctx.precision = torch.autocast(x.device.type, x.dtype) if x.dtype != weight.dtype else None
        return target - z.log(), mean - z.log()

    @staticmethod
    def backward(ctx: Any, d_target: Tensor, d_mean: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, targets, odds, z, centroid = ctx.saved_tensors
        d_odds, d_each = -(d_target + d_mean) / z, d_mean / len(weight)
        with ctx.precision or nullcontext():
            d_x, d_weight = odds.T @ weight, odds @ (d_odds[:, None] * x)
        d_x = d_odds[:, None] * d_x + d_target[:, None] * weight[targets]
        d_x += d_mean[:, None] * centroid
        d_weight = d_weight.to(weight.dtype).add_((d_each[:, None] * x).sum(0))
        d_weight.index_add_(0, targets, d_target[:, None] * x)
        d_bias = (odds @ d_odds + d_each.sum()).index_add_(0, targets, d_target)
        return d_x, d_weight, d_bias, None

"""Three ordinary layers, written for speed. Each is tested against its textbook form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
        return (groups * kept.div_(1 - self.rate)).view_as(x)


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
        return F.linear(x.contiguous(), weight)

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


def target_log_probs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Of ``log_softmax(logits)`` (R, V): the targets' entries (R,), and each row's mean (R,).

    The means are for label smoothing. Autograd would make four (R, V) tensors going back; this
    makes one.
    """
    return _TargetLogProbs.apply(logits, targets[:, None])


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        ctx.save_for_backward(log_probs, targets)
        return log_probs.gather(1, targets)[:, 0], log_probs.mean(1)

    @staticmethod
    def backward(ctx: Any, d_target: Tensor, d_mean: Tensor) -> tuple[Tensor, None]:
        log_probs, targets = ctx.saved_tensors
        d_target, d_mean = d_target[:, None], d_mean[:, None]
        grad = log_probs.exp().mul_(-(d_target + d_mean)).add_(d_mean / log_probs.shape[1])
        return grad.scatter_add_(1, targets, d_target), None

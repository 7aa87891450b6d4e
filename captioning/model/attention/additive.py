"""``v . tanh(q + k)`` for every query and key, without keeping the (B, N, L, A) tensor between.

That tensor is the largest in the model, and autograd would keep one for every word. Here it is
made a block at a time, so that it stays in the processor's cache, and made again for the backward
pass. It needs no tanh either, which is slow on a CPU:

    tanh(q + k) = 2 s - 1,   s = 1 / (1 + factor(q) factor(k)),   factor(x) = exp(-2 x)
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from captioning.system.devices import full_precision

CPU_BLOCK = 1 << 19  # elements, for each thread
LIMIT = 30  # q and k are cut off here, far past where tanh saturates, to keep exp finite


def factor(x: Tensor, exact: torch.dtype) -> Tensor:
    return (-2 * x.to(exact).clamp(-LIMIT, LIMIT)).exp()


def additive_score(of_query: Tensor, of_keys: Tensor, v: Tensor) -> Tensor:
    """From the factors (B, N, A) and (B, L, A), and v (A,), to (B, N, L)."""
    with full_precision(of_query):
        return _Additive.apply(of_query, of_keys, v)


def _blocks(of_query: Tensor, of_keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some images, some of their queries, and their s (b, n, L, A)."""
    images, queries, _ = of_query.shape
    fitting = images * queries
    if of_query.is_cpu:
        fitting = max(1, CPU_BLOCK * torch.get_num_threads() // of_keys[0].numel())
    b, n, one = max(1, fitting // queries), min(fitting, queries), of_query.new_ones(())
    for these in (slice(start, start + b) for start in range(0, images, b)):
        for rows in (slice(start, start + n) for start in range(0, queries, n)):
            s = torch.addcmul(one, of_query[these, rows, None], of_keys[these, None]).reciprocal_()
            yield these, rows, s


class _Additive(torch.autograd.Function):
    """The derivative of ``2 s`` by either factor f is ``-2 (s - s^2) / f``."""

    @staticmethod
    def forward(ctx: Any, of_query: Tensor, of_keys: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(of_query, of_keys, v)
        out = of_query.new_empty(*of_query.shape[:2], of_keys.shape[1])
        for these, rows, s in _blocks(of_query, of_keys):
            out[these, rows] = s @ v
        return 2 * out - v.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        of_query, of_keys, v = ctx.saved_tensors
        d_query, d_keys = of_query.new_empty(of_query.shape), of_keys.new_zeros(of_keys.shape)
        d_v = torch.zeros_like(v)
        for these, rows, s in _blocks(of_query, of_keys):
            part = grad[these, rows]
            d_v.addmv_(s.flatten(0, 2).T, part.flatten())
            s.addcmul_(s, s, value=-1).mul_(part[..., None])
            d_query[these, rows] = s.sum(2)
            d_keys[these].add_(s.sum(1))
        d_query.div_(of_query).mul_(-2 * v)
        return d_query, d_keys.div_(of_keys).mul_(-2 * v), 2 * d_v - grad.sum()

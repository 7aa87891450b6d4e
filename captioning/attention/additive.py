"""``v . tanh(q + k)`` for every query and key, without keeping the (B, N, L, A) tensor between.

That tensor is the largest in the model, and autograd would keep one for every word. Here it is
made a few images at a time, so that it stays in the processor's cache, and made again for the
backward pass. It needs no tanh either, which is slow on a CPU:

    tanh(q + k) = 2 s - 1,   s = sigmoid(2 (q + k)) = 1 / (1 + exp(-2 q) exp(-2 k))
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from captioning.devices import full_precision

CPU_BLOCK = 1 << 19  # elements
LIMIT = 40  # q and k are cut off here, far past where tanh saturates, to keep exp finite


def additive_score(query: Tensor, keys: Tensor, v: Tensor) -> Tensor:
    """(B, N, A), (B, L, A), (A,) -> (B, N, L)."""
    with full_precision(query):
        return _Additive.apply(query.to(v.dtype), keys.to(v.dtype), v)


def _sigmoids(query: Tensor, keys: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """``sigmoid(2 (q + k))``, (b, N, L, A), for one block of images after another."""
    step = max(1, CPU_BLOCK // (query.shape[1] * keys[0].numel())) if query.is_cpu else len(query)
    of_query, of_keys = (x.clamp(-LIMIT, LIMIT).mul_(-2).exp_() for x in (query, keys))
    one = query.new_ones(())
    for start in range(0, len(query), step):
        block = slice(start, start + step)
        yield (
            block,
            torch.addcmul(one, of_query[block, :, None], of_keys[block, None]).reciprocal_(),
        )


class _Additive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(query, keys, v)
        return 2 * torch.cat([s @ v for _, s in _sigmoids(query, keys)]) - v.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, v = ctx.saved_tensors
        d_query, d_keys = query.new_empty(query.shape), keys.new_empty(keys.shape)
        d_v = -grad.sum().expand_as(v)
        for block, s in _sigmoids(query, keys):
            d_v = d_v + 2 * (grad[block].flatten() @ s.flatten(0, 2))
            s.addcmul_(s, s, value=-1).mul_(grad[block, ..., None])  # tanh' = 4 (s - s^2)
            torch.sum(s, dim=2, out=d_query[block])
            torch.sum(s, dim=1, out=d_keys[block])
        return d_query.mul_(4 * v), d_keys.mul_(4 * v), d_v

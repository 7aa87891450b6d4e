"""``v . tanh(q + k)`` for every query and key, without storing the (B, N, L, A) tensor of sums.

That tensor is the largest in the model. On a CPU it is computed in blocks that fit the cache, and
computed again in the backward pass. A CPU's tanh is slow, so the blocks use

    tanh(q + k) = 2 s - 1,   s = 1 / (1 + exp(-2 q) exp(-2 k))

which takes the exponentials before the pairs are formed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from captioning.system.devices import full_precision

CPU_BLOCK = 1 << 19  # elements, for each thread
LIMIT = 40  # beyond it, exp(2 x) would overflow


def additive_score(query: Tensor, keys: Tensor, v: Tensor) -> Tensor:
    """(B, N, A), (B, L, A), (A,) -> (B, N, L)."""
    with full_precision(query):
        if (
            query.is_cpu
            and not torch.compiler.is_compiling()
            and _in_range(query.detach(), keys.detach())
        ):
            return _Blocked.apply(query, keys, v)
        return torch.tanh(query[:, :, None] + keys[:, None]) @ v


def _in_range(*tensors: Tensor) -> bool:
    return all(low > -LIMIT and high < LIMIT for low, high in map(torch.aminmax, tensors))


def _blocks(query: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some images, some of their queries, and their s (b, n, L, A)."""
    query, keys, one = (-2 * query).exp_(), (-2 * keys).exp_(), query.new_ones(())
    images, queries, _ = query.shape
    fitting = max(1, CPU_BLOCK * torch.get_num_threads() // keys[0].numel())
    b, n = max(1, fitting // queries), min(fitting, queries)
    for these in (slice(start, start + b) for start in range(0, images, b)):
        for rows in (slice(start, start + n) for start in range(0, queries, n)):
            s = torch.addcmul(one, query[these, rows, None], keys[these, None]).reciprocal_()
            yield these, rows, s


class _Blocked(torch.autograd.Function):
    """The derivative of ``2 s`` by q or by k is ``4 (s - s^2)``."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(query, keys, v)
        out = query.new_empty(*query.shape[:2], keys.shape[1])
        for these, rows, s in _blocks(query, keys):
            out[these, rows] = s @ v
        return 2 * out - v.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, v = ctx.saved_tensors
        d_query, d_keys = query.new_empty(query.shape), keys.new_zeros(keys.shape)
        d_v = torch.zeros_like(v)
        for these, rows, s in _blocks(query, keys):
            part = grad[these, rows]
            d_v.addmv_(s.flatten(0, 2).T, part.flatten())
            s.addcmul_(s, s, value=-1).mul_(part[..., None])
            d_query[these, rows] = s.sum(2)
            d_keys[these].add_(s.sum(1))
        return d_query.mul_(4 * v), d_keys.mul_(4 * v), 2 * d_v - grad.sum()

"""Matrix products by the library that is fastest on this processor.

torch gives fp32 to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, and has
bf16 already. The choice is never made by timing, or a resumed run might round differently.
"""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LARGE = 1 << 29  # multiply-adds; oneDNN compiles and keeps code for each shape, which must pay


@functools.cache
def prefers_onednn() -> bool:
    about = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in (about.read_text() if about.exists() else platform.processor())
    )


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b + bias`` for two matrices, where no gradient is wanted."""
    if _by_onednn(a, b.shape[1]):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return F.linear(a, b.T, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _by_onednn(x, len(weight)):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def _by_onednn(x: Tensor, outputs: int) -> bool:
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and in_fp32 and x.numel() * outputs >= LARGE and prefers_onednn()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(grad, weight) if for_x else None,
            product(grad.T, x) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )

"""The decoders' layers. `Dropout` and `Linear` are subclasses of torch's, faster on a CPU."""

import functools
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.encoders.encoder import Grid
from captioning.system.devices import for_products

LARGE = 1 << 29  # multiply-adds from which oneDNN repays compiling code for a shape


class Cells(nn.Module):
    """Normalises the encoder's features, projects them, and adds each cell's position."""

    places: Tensor

    def __init__(self, grid: Grid, width: int, dropout: float, gain: float) -> None:
        super().__init__()
        self.normalise = grid.normalise
        self.dropout = Dropout(dropout)
        self.project = Linear(grid.depth, width)
        self.norm = nn.LayerNorm(width)
        self.place = nn.Linear(2, width, bias=False)
        lines = (torch.linspace(-1, 1, side) for side in (grid.rows, grid.columns))
        self.register_buffer("places", torch.cartesian_prod(*lines))  # (L, 2)
        self.norm.weight.data *= gain
        self.place.weight.data *= gain

    def forward(self, features: Tensor) -> Tensor:
        """(B, L, D) -> (B, L, width). A CPU normalises image by image, inside its cache."""
        by_image = features.is_cpu and not torch.compiler.is_compiling()
        blocks = features.split(1) if by_image else [features]
        x = self.project(torch.cat([self._normalised(block) for block in blocks]))
        return self.norm(x.to(self.places.dtype)) + self.place(self.places)

    def _normalised(self, features: Tensor) -> Tensor:
        x = self.dropout(self.normalise(features.to(self.places.dtype)))
        # Without centring, the part that all cells share dominates the updates and slows learning.
        return for_products(x - x.mean(-1, keepdim=True))


@torch.no_grad()
def initialise_lstm(lstm: nn.LSTM | nn.LSTMCell, inputs: Sequence[int]) -> None:
    """Initialises each input's weights as a linear layer of its own, and keeps one bias of two."""
    w_ih, w_hh, b_ih, b_hh = lstm.parameters()
    word, *others = w_ih.split(list(inputs), dim=1)
    fan_ins = inputs[0], inputs[0], lstm.hidden_size, *inputs[1:]
    for block, fan_in in zip((word, b_ih, w_hh, *others), fan_ins, strict=True):
        block.copy_(torch.empty(block.shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))
    b_ih.chunk(4)[1].add_(1.5)  # the forget gate starts open, so that the first state lasts
    b_hh.requires_grad_(False).zero_()


class Dropout(nn.Dropout):
    """On a CPU, one 64-bit random number decides four elements. See also `shared_dropout`."""

    copies = 1

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        rows = x.reshape(-1, x.shape[-1])
        groups = rows.unflatten(0, (-1, 1 if len(rows) % self.copies else self.copies))
        kept = _bernoulli(groups[:, :1], 1 - self.p)
        return (groups * kept.mul_(1 / (1 - self.p))).view(x.shape)


@contextmanager
def shared_dropout(model: nn.Module, copies: int) -> Iterator[None]:
    """Gives each run of `copies` adjacent captions one mask, in every `Dropout` of `model`."""
    layers = [x for x in model.modules() if isinstance(x, Dropout)] if copies > 1 else []
    for layer in layers:
        layer.copies = copies
    try:
        yield
    finally:
        for layer in layers:
            layer.copies = 1


def _bernoulli(like: Tensor, chance: float) -> Tensor:
    """Ones with probability `chance`, and zeros elsewhere."""
    if not like.is_cpu:  # a GPU draws cheaply, and MPS has no 64-bit draws
        return like.new_empty(like.shape).bernoulli_(chance)
    bits = like.new_empty((like.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: like.numel()].view(like.shape)
    return draws.ge_(min(round((1 - chance) * 2**16), 2**16 - 1) - 2**15).to(like.dtype)


class Linear(nn.Linear):
    """Gives large fp32 products to oneDNN on AMD's processors, where MKL leaves AVX-512 unused.

    The choice is never made by timing, or a resumed run might round differently.
    """

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _by_onednn(x, len(weight)):
        return F.linear(x, weight, bias)
    return _OneDnnLinear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b + bias`` for two matrices, where no gradient is wanted."""
    if _by_onednn(a, b.shape[1]):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return F.linear(a, b.T, bias)


@functools.cache
def prefers_onednn() -> bool:
    about = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in (about.read_text() if about.exists() else platform.processor())
    )


def _by_onednn(x: Tensor, outputs: int) -> bool:
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and in_fp32 and x.numel() * outputs >= LARGE and prefers_onednn()


class _OneDnnLinear(torch.autograd.Function):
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

"""Rewrites of torchvision's frozen CNNs that give the same function in less time."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


def fold_batch_norms(network: nn.Module) -> None:
    """A frozen batch norm is an affine map, which the convolution before it can take over."""
    for block in list(network.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(block.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(block, first, fuse_conv_bn_eval(conv, norm))
                setattr(block, second, nn.Identity())


def can_fuse(device: torch.device, bf16: bool) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()):
        return False
    return not bf16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def fuse_residual_blocks(network: nn.Module) -> None:
    """After folding. oneDNN then does each convolution, sum and ReLU in one pass."""
    for stage in list(network.modules()):
        for name, block in list(stage.named_children()):
            if hasattr(block, "downsample"):
                setattr(stage, name, _FusedBlock(block))


class _FusedBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        *self.first, self.last = (_Packed(c) for c in block.children() if isinstance(c, nn.Conv2d))
        self.shortcut = _Packed(block.downsample[0]) if block.downsample else None

    def forward(self, x: Tensor) -> Tensor:
        convolve, y = torch.ops.mkldnn._convolution_pointwise, x
        for conv in self.first:
            y = convolve(y, *conv.arguments(y), "relu", [], "")
        if self.shortcut:
            x = convolve(x, *self.shortcut.arguments(x), "none", [], "")
        return convolve.binary(y, x, *self.last.arguments(y), "add", None, "relu", [], "")


class _Packed:
    """A convolution whose weights are put in oneDNN's order once, and not for every batch."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self.weight: Tensor = conv.weight
        self.bias, self.geometry = (
            conv.bias,
            (conv.padding, conv.stride, conv.dilation, conv.groups),
        )

    def __getstate__(self) -> dict[str, Any]:
        """oneDNN's tensors can be neither copied nor pickled."""
        return vars(self) | {"weight": self.weight.to_dense()}

    def arguments(self, x: Tensor) -> tuple[Any, ...]:
        if not self.weight.is_mkldnn:
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self.weight = reorder(self.weight, *self.geometry, x.shape)
        return self.weight, self.bias, *self.geometry

"""Rewrites of a frozen CNN that give the same function in less time."""

import itertools

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def fold_batch_norms(network: nn.Module) -> None:
    """A frozen batch norm is an affine map, which the convolution before it can take over."""
    for block in list(network.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(block.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(block, first, fuse_conv_bn_eval(conv, norm))
                setattr(block, second, nn.Identity())

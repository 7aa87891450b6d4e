"""Dropout that is cheap on a CPU, and that a caption's sampled runs can share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """On a CPU, it takes one random byte for each element, so `p` is rounded to a 256th.

    torch's own draws a whole random number for each, which was a fifth of a training step.
    """

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(256 * self.p)  # of the 256 values of a byte
        if not (self.training and x.is_cpu and 0 < dropped < 256):
            return super().forward(x)
        bits = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        kept = bits.view(torch.uint8)[: x.numel()].view(x.shape).ge_(dropped)
        return (x * kept.to(x.dtype)).mul_(256 / (256 - dropped))


class SharedDropout(Dropout):
    """Dropout that can use one mask for all the sampled runs of a caption.

    Their rewards then differ only because they read different cells, which makes a better baseline.
    """

    samples = 1

    def forward(self, x: Tensor) -> Tensor:
        """Takes (B, N, ...), where each group of `samples` entries along N is one caption."""
        if self.samples == 1 or x.shape[1] % self.samples:
            return super().forward(x)
        mask = super().forward(torch.ones_like(x[:, :: self.samples]))
        return x * mask.repeat_interleave(self.samples, dim=1)

    @contextmanager
    def shared(self, samples: int) -> Iterator[None]:
        self.samples = samples
        try:
            yield
        finally:
            self.samples = 1

"""A plug-in, in a package of its own.

pip install ./examples/sparsemax
captioning train soft --readout sparse_attention:Sparsemax
"""

import torch
from torch import Tensor

from captioning.extend import Pick, Readout


class Sparsemax(Readout):
    """``max(z - tau, 0)``, with the tau that makes the sum 1 (Martins and Astudillo 2016).

    It reads a few cells and gives the others exactly nothing. Adding a constant to z changes
    nothing, so log-probabilities serve as well as logits.
    """

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        ranked = log_alpha.sort(dim=-1, descending=True).values  # (B, N, L)
        count = torch.arange(1, ranked.shape[-1] + 1, device=ranked.device)
        tau = ((ranked.cumsum(-1) - 1) / count).amax(-1, keepdim=True)
        return Pick.mixture((log_alpha - tau).relu())

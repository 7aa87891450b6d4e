"""Copying tensors to a GPU without making the processor wait for it.

A plain copy waits until the GPU has finished all the work queued so far. A small model's steps are
short, so a few such waits in each would leave the GPU idle for much of the time.
"""

import torch
from torch import Tensor


def pinned(x: Tensor, device: torch.device) -> Tensor:
    """Returns a CPU tensor in the page-locked memory from which `device` can copy on its own."""
    if device.type != "cuda" or not x.is_cpu:
        return x
    with torch.cuda.device(device):  # a worker thread would otherwise use GPU 0
        return x.contiguous().pin_memory()


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, which on CUDA only queues the copy."""
    return pinned(x, device).to(device, non_blocking=device.type == "cuda")

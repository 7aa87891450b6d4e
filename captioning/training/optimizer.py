"""AdamW, and its learning rate over a run."""

import math

import torch
from torch import nn

from captioning.settings import OptimizerSettings

WARM_UP = 0.1  # of the steps


def build_optimizer(module: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """Only matrices decay. A norm's gain, a bias or a sharpness has no reason to be near zero.

    RMSProp is Adam without momentum. torch's own would add the decay to the gradient.
    """
    decayed = [p for p in module.parameters() if p.ndim > 1 or settings.decay_everything]
    spared = [p for p in module.parameters() if p.ndim <= 1 and not settings.decay_everything]
    groups = [
        {"params": decayed, "weight_decay": settings.weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    betas = (0.0, 0.99) if settings.optimizer == "rmsprop" else (0.9, 0.999)
    return torch.optim.AdamW(groups, settings.lr, betas, fused=True)


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    if settings.schedule == "constant":
        return settings.lr
    warming = (step + 1) / math.ceil(WARM_UP * steps)
    cooling = max(0, step / steps - WARM_UP) / (1 - WARM_UP)
    return settings.lr * min(warming, (1 + math.cos(math.pi * cooling)) / 2)

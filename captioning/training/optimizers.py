"""The optimisers, and the schedule of their learning rate."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from captioning.config.settings import OptimizerSettings

WARM_UP = 0.1  # the share of the steps in which the cosine schedule rises
RISE, FALL = 0.03, 0.7  # the shares in which the linear one rises and falls; it is flat between


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    if settings.schedule == "constant":
        return settings.lr
    if settings.schedule == "linear":
        return settings.lr * min((step + 1) / math.ceil(RISE * steps), 1, (1 - step / steps) / FALL)
    warming = (step + 1) / math.ceil(WARM_UP * steps)
    cooling = max(0, step / steps - WARM_UP) / (1 - WARM_UP)
    return settings.lr * min(warming, (1 + math.cos(math.pi * cooling)) / 2)


def build_optimizer(module: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """Builds the optimiser. Weight decay applies to matrices, and not to biases or gains.

    RMSProp is built as AdamW without momentum, since torch's RMSprop has no decoupled decay.
    """
    hidden = _hidden_matrices(module) if settings.optimizer == "muon" else {}
    others = [p for p in module.parameters() if p not in hidden]
    decayed = [p for p in others if p.ndim > 1]
    spared = [p for p in others if p.ndim <= 1]
    groups = [
        {"params": decayed, "weight_decay": settings.weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    if settings.optimizer == "muon":
        groups.append({"params": list(hidden), "weight_decay": settings.weight_decay})
        return Muon(groups, settings.lr, fused=True)
    betas = (0.0, 0.99) if settings.optimizer == "rmsprop" else (0.9, 0.999)
    return torch.optim.AdamW(groups, settings.lr, betas, fused=True)


def _hidden_matrices(module: nn.Module) -> dict[Tensor, None]:
    """The matrices for Muon: all but embeddings, the output layer and those under 3 wide."""
    layers = ((name.removeprefix("decoder."), layer) for name, layer in module.named_modules())
    tables = [
        layer for name, layer in layers if name == "output" or isinstance(layer, nn.Embedding)
    ]
    spared = {p for table in tables for p in table.parameters()}
    matrices = (p for p in module.parameters() if p.ndim == 2 and min(p.shape) > 2)
    return dict.fromkeys(p for p in matrices if p not in spared)


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the last group of parameters, and AdamW for the others.

    A matrix moves along its Nesterov momentum, with all singular values made about equal.
    `torch.optim.Muon` does that in bf16, which most processors must emulate, many times slower.
    """

    MOMENTUM = 0.95
    SIZE = 0.3  # an update's root mean square, over the learning rate; AdamW's is much the same

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[-1]
        for matrix in (p for p in group["params"] if p.grad is not None):
            if "momentum" not in (state := self.state[matrix]):  # AdamW's loader wants a step
                state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}
            momentum = state["momentum"].lerp_(matrix.grad, 1 - self.MOMENTUM)
            update = orthogonalised(matrix.grad.lerp(momentum, self.MOMENTUM))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=group["lr"] * self.SIZE * math.sqrt(max(matrix.shape)))
            matrix.grad = None  # so that AdamW passes over it
        return super().step(closure)


def orthogonalised(matrix: Tensor) -> Tensor:
    """About ``U V^T``, for ``matrix = U S V^T``, by five steps of Newton and Schulz's iteration.

    A step is ``X <- (a + b R + c R^2) X``, with ``R = X X^T``. They are gathered on the small R.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = 3.4445, -4.775, 2.0315
    x = matrix / (matrix.norm() + 1e-7)
    gram, identity = x @ x.T, torch.eye(len(x), dtype=x.dtype, device=x.device)
    factor = gathered = torch.addmm(a * identity + b * gram, gram, gram, alpha=c)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c)
        gathered = factor @ gathered
    return gathered @ x

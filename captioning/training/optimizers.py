"""The optimisers, and the schedule of their learning rate."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from captioning.config.settings import OptimizerSettings, Settings
from captioning.system.devices import has_bf16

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


def build_optimizer(module: nn.Module, settings: Settings) -> torch.optim.Optimizer:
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
        muon = Muon(groups, settings.lr, fused=True)
        muon.bf16 = settings.precision == "bf16" and all(has_bf16(p.device) for p in hidden)
        return muon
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
    `torch.optim.Muon` takes the matrices one by one and always in bf16, which most processors must
    emulate, many times slower.
    """

    MOMENTUM = 0.95
    SIZE = 0.3  # an update's root mean square, over the learning rate; AdamW's is much the same
    bf16 = False  # whether to orthogonalise in bf16

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[-1]
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for matrices in by_shape.values():
            self._move(matrices, group["lr"], group["weight_decay"])
        return super().step(closure)

    def _move(self, matrices: list[Any], rate: float, decay: float) -> None:
        """Updates matrices of one shape together, so that a GPU has few kernels to launch."""
        gradients, momenta = [], []
        for matrix in matrices:
            state = self.state[matrix]
            if "momentum" not in state:  # AdamW's loader wants a step too
                state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}
            gradients.append(matrix.grad)
            momenta.append(state["momentum"])
            matrix.grad = None  # so that AdamW passes over it
        torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, self.MOMENTUM)  # Nesterov's look-ahead
        stacked = torch.stack(gradients)
        updates = orthogonalised(stacked, torch.bfloat16 if self.bf16 else stacked.dtype)
        size = rate * self.SIZE * math.sqrt(max(matrices[0].shape))
        torch._foreach_mul_(matrices, 1 - rate * decay)
        torch._foreach_sub_(matrices, updates.unbind(), alpha=size)


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns about ``U V^T`` for each ``U S V^T`` of (K, rows, columns), computed in `dtype`.

    It takes five steps of Newton and Schulz's iteration, ``X <- (a + b R + c R^2) X`` with
    ``R = X X^T``. R is smaller than X, so several steps' factors are multiplied together before
    they are applied to X. R is computed afresh once, or bf16's rounding errors would grow.
    """
    a, b, c = 3.4445, -4.775, 2.0315
    tall = matrices.shape[1] > matrices.shape[2]  # then all of this is done to X^T
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)).to(dtype)

    def factor_of(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    for steps in (3, 2):
        wide = (x.mT if tall else x).squeeze(0)  # on a CPU, a batch of one would be copied
        gram = (wide @ wide.mT).view(len(x), wide.shape[-2], -1)
        factor = product = factor_of(gram)
        for _ in range(steps - 1):
            gram = factor @ gram @ factor
            factor = factor_of(gram)
            product = factor @ product
        x = x @ product.mT if tall else product @ x
    return x.to(matrices.dtype)

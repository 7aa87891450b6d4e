"""From the output layer's logits to the log-probabilities of given words.

Training needs only two numbers of each softmax over the vocabulary: the given word's
log-probability, and the mean of all words', for label smoothing. So the softmax itself is never
formed. Its normaliser is a sum of exponentials, which `_Exponentials` provides.
"""

from typing import Any

import torch
from torch import Tensor

TINY = 1e-30  # the least probability, so that its log is finite


def word_log_probs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probabilities, and the mean log-probability over the vocabulary.

    (..., V), (...) -> (...), (...).
    """
    exp, target, mean = _Exponentials.apply(logits, targets[..., None])
    log_z = exp.sum(-1).to(mean.dtype).log()
    return target[..., 0] - log_z, mean - log_z


def pair_log_probs(g: Tensor, u: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what `word_log_probs` would for the logits ``g_m + u_l``, for every word and cell.

    (B, M, V), (B, L, V), (B, M) -> (B, M, L). The (M, L, V) logits are never formed, as their
    softmaxes' normalisers are the matrix product ``exp(g) @ exp(u).T``.
    """
    exp_g, target_g, mean_g = _Exponentials.apply(g, targets[..., None])
    exp_u, target_u, mean_u = _Exponentials.apply(u, targets[:, None].expand(-1, u.shape[1], -1))
    log_z = _Normalisers.apply(exp_g, exp_u).to(mean_g.dtype).clamp(min=TINY).log()
    return target_g + target_u.mT - log_z, mean_g[..., None] + mean_u[:, None] - log_z


class _Exponentials(torch.autograd.Function):
    """Returns ``exp(x)``, the entries `index` of x, and x's mean, where x is logits - max(logits).

    The maximum counts as a constant, as it cancels in every log-probability. Autograd would make a
    tensor as large as the logits for each result's gradient, and add them up. This makes one.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        top = logits.amax(-1, keepdim=True)
        picked = logits.gather(-1, index).to(dtype) - top
        mean = logits.sum(-1).to(dtype) / logits.shape[-1] - top[..., 0]
        return (logits - top).exp_(), picked, mean

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, ...]) -> None:
        exp, index = output[0], inputs[1]
        starts = torch.arange(0, exp.numel(), exp.shape[-1], device=exp.device)  # of each row
        ctx.save_for_backward(exp, (index + starts.view(*exp.shape[:-1], 1)).reshape(-1))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        exp, places = ctx.saved_tensors
        of_exp, of_picked, of_mean = gradients
        spread = (of_mean[..., None] / exp.shape[-1]).to(exp.dtype)
        gradient = (exp * of_exp).add_(spread).reshape(-1)
        # `scatter_add_` would do the same, but on a CPU it copies a bf16 tensor to fp32 and back.
        gradient.index_add_(0, places, of_picked.reshape(-1).to(exp.dtype))
        return gradient.view(exp.shape), None


class _Normalisers(torch.autograd.Function):
    """``a @ b.mT``. Autograd would give b's gradient transposed, which is slow to work with."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return a @ b.mT

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (a, b), (gradient,) = ctx.saved_tensors, gradients
        return gradient @ b, gradient.mT @ a

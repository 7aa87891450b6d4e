"""The map to the vocabulary, with the log-probabilities that training needs of it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from captioning.model.products import Linear, linear, product
from captioning.system.devices import for_products, full_precision

CPU_BLOCK = 1 << 18  # logits for each thread at a time, so that they stay in its cache


class Output(Linear):
    """The map to the vocabulary's logits."""

    def log_probs(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Of ``log_softmax(self(x))`` (R, V): the targets' entries, and each row's mean.

        The means are for label smoothing. Autograd would make six (R, V) tensors on the way there
        and back; this makes one, and under autocast keeps it in bf16.
        """
        return _LogProbs.apply(x, self.weight, self.bias, targets)

    def log_probs_of_sums(self, x: Tensor, y: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The same of ``x_m + y_l`` for every pair: (B, M, E), (B, L, E), (B, M) -> (B, M, L).

        The layer is linear, so it runs on M + L rows, and not on M x L.
        """
        exact = self.weight.dtype
        log_z = _LogNormalisers.apply(self(x), linear(y, self.weight), exact)
        with full_precision(x):
            x, y = x.to(exact), y.to(exact)
            rows, centroid = F.embedding(targets, self.weight), self.weight.mean(0)
            biases = F.embedding(targets, self.bias[:, None])
            target = (x * rows).sum(-1, keepdim=True) + biases + rows @ y.mT
            mean = (x @ centroid + self.bias.mean())[:, :, None] + (y @ centroid)[:, None]
        return target - log_z, mean - log_z


class _LogProbs(torch.autograd.Function):
    """``log p_j = logit_j - log Z``, whose derivative by ``logit_k`` is ``[j = k] - p_k``."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        exact, low_x, low_weight = weight.dtype, for_products(x), for_products(weight)
        table = product(low_x, low_weight.T, bias)  # (R, V): the logits, and then the chances
        target = table.gather(1, targets[:, None])[:, 0]
        log_z = torch.empty_like(target, dtype=exact)
        rows = max(1, CPU_BLOCK * torch.get_num_threads() // len(weight)) if x.is_cpu else len(x)
        for logits, out in zip(table.split(rows), log_z.split(rows), strict=True):
            chances = (wide := logits.to(exact)).softmax(1)
            out.copy_(wide.amax(1) - chances.amax(1).log())
            logits.copy_(chances)
        centroid = weight.mean(0)
        ctx.save_for_backward(low_x, low_weight, targets, table, centroid)
        return target - log_z, (x * centroid).sum(1) + bias.mean() - log_z

    @staticmethod
    def backward(ctx: Any, d_target: Tensor, d_mean: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, targets, chances, centroid = ctx.saved_tensors
        d_target, d_mean = d_target[:, None], d_mean[:, None]
        d_log_z, d_each = -(d_target + d_mean), d_mean / len(weight)
        d_x = d_log_z * product(chances, weight) + d_target * weight[targets] + d_mean * centroid
        d_weight = product(chances.T, (d_log_z * x).to(x.dtype)).to(centroid.dtype)
        d_weight.add_((d_each * x).sum(0)).index_add_(0, targets, d_target * x)
        d_bias = product(d_log_z.T.to(x.dtype), chances)[0].to(centroid.dtype) + d_each.sum()
        return d_x, d_weight, d_bias.index_add_(0, targets, d_target[:, 0]), None


class _LogNormalisers(torch.autograd.Function):
    """``log sum_v exp(g_mv + u_lv)`` for every m and l, as ``log(exp(g) @ exp(u).T)``."""

    @staticmethod
    def forward(ctx: Any, g: Tensor, u: Tensor, exact: torch.dtype) -> Tensor:
        (g_odds, g_shift), (u_odds, u_shift) = _odds(g.to(exact)), _odds(u.to(exact))
        with full_precision(g):
            z = (g_odds @ u_odds.mT).clamp_(min=1e-30)
        ctx.save_for_backward(g_odds.to(g.dtype), u_odds.to(u.dtype), z)
        return z.log() + g_shift + u_shift.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        g_odds, u_odds, z = ctx.saved_tensors
        d_z = (grad / z).to(g_odds.dtype)
        return (d_z @ u_odds).mul_(g_odds), (d_z.mT @ g_odds).mul_(u_odds), None


def _odds(logits: Tensor) -> tuple[Tensor, Tensor]:
    """``exp(logits - shift)`` and the shift. torch's softmax is faster than its exp."""
    odds = logits.softmax(-1)
    return odds, logits.amax(-1, keepdim=True) - odds.amax(-1, keepdim=True).log()

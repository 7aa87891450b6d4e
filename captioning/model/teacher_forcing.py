"""Teacher forcing: leading any decoder along given captions, one word at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from captioning.data.vocabulary import PAD, START
from captioning.model.attention.readouts import Readout

CPU_ROWS = 128  # of logits at a time, so that the backward pass stays in the cache


class Trace(NamedTuple):
    """Captions, with all that went into each word. Values outside the mask are zero.

    With a sentinel, the L cells are followed by one more entry: looking nowhere.
    """

    tokens: Tensor  # (B, N, T), the end token included
    mask: Tensor  # (B, N, T)
    log_prob: Tensor  # (B, N, T), of each token
    mean_log_prob: Tensor  # (B, N, T), over the vocabulary, for label smoothing
    log_alpha: Tensor  # (B, N, T, L), the attention distribution
    weights: Tensor  # (B, N, T, L), what was read
    log_pick: Tensor  # (B, N, T), the log-probability of the cell that was picked
    gate: Tensor  # (B, N, T)

    def masked(self) -> "Trace":
        """With everything outside the mask set to zero."""
        masks = {3: ~self.mask, 4: ~self.mask[..., None]}
        return Trace(*(x.masked_fill(masks[x.ndim], 0) for x in self))


def teacher_force(
    step: Callable[..., Any],
    output: Callable[[Tensor], Tensor],
    memory: Any,
    state: Any,
    tokens: Tensor,
    readout: Readout,
) -> Trace:
    """Calls `step` for each word of `tokens` (B, N, T), and then `output` once on its results.

    The last images and slots are dropped as their captions end, so sort them longest first.
    """
    going = (tokens != PAD).cpu()
    tokens = tokens.to(memory.mean.device)
    previous, steps = F.pad(tokens, (1, -1), value=START), []
    for t in range(int(going.sum(-1).max())):
        images, slots = (going[..., t].nonzero().amax(0) + 1).tolist()
        memory, state = _leading(memory, images), _leading(state, images, slots)
        word = previous[:images, :slots, t]
        state, result, attention = step(memory, state, word, torch.full_like(word, t), readout)
        steps.append((result, *attention[1:]))

    def padded(column: Sequence[Tensor]) -> Tensor:
        """T tensors of (at most B, at most N, ...) -> (B, N, T, ...)."""
        b, n, length = tokens.shape
        inner = [0, 0] * (column[0].ndim - 2)
        whole = [F.pad(x, (*inner, 0, n - x.shape[1], 0, b - len(x))) for x in column]
        return torch.stack(whole + [torch.zeros_like(whole[0])] * (length - len(whole)), dim=2)

    results, *details = map(padded, zip(*steps, strict=True))
    log_probs = word_log_probs(output, results, tokens, going)
    return Trace(tokens, tokens != PAD, *log_probs, *details).masked()


def word_log_probs(
    output: Callable[[Tensor], Tensor], results: Tensor, tokens: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability, and the vocabulary's mean. `output` skips the padding.

    The `mask` is on the CPU, so that a GPU is not waited for.
    """
    real = tuple(index.to(tokens.device) for index in mask.nonzero(as_tuple=True))
    logits, rows = output(results[real]), []
    dtype = torch.promote_types(logits.dtype, torch.float32)
    size = CPU_ROWS if logits.is_cpu else len(logits)
    for block, wanted in zip(logits.split(size), tokens[real].split(size), strict=True):
        log_probs = block.log_softmax(-1, dtype=dtype)
        mean = log_probs.sum(-1, keepdim=True) / log_probs.shape[-1]
        rows.append(torch.cat([log_probs.gather(-1, wanted[:, None]), mean], dim=-1))
    found = logits.new_zeros(*mask.shape, 2, dtype=dtype).index_put(real, torch.cat(rows))
    return found[..., 0], found[..., 1]


def pad(captions: Sequence[Sequence[Sequence[int] | np.ndarray]]) -> Tensor:
    """Each image's captions, as one (B, N, T) tensor."""
    longest = max(len(caption) for image in captions for caption in image)
    tokens = np.full((len(captions), max(map(len, captions)), longest), PAD)
    for b, image in enumerate(captions):
        for n, caption in enumerate(image):
            tokens[b, n, : len(caption)] = caption
    return torch.from_numpy(tokens)


def _leading(tree: Any, *sizes: int) -> Any:
    """Every tensor of `tree`, with its leading axes cut to `sizes`."""

    def cut(x: Tensor) -> Tensor:
        return x if x.shape[: len(sizes)] == sizes else x[tuple(map(slice, sizes))].contiguous()

    return tree_map_only(Tensor, cut, tree)

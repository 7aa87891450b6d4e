"""Teacher forcing: running any decoder on given captions, with the true previous word as input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map, tree_map_only

from captioning.data.vocabulary import PAD, START
from captioning.model.attention.readouts import Readout
from captioning.system.transfers import to_device

CPU_ROWS = 128  # of logits at a time, so that the softmax's tensors fit the processor's cache


class Trace(NamedTuple):
    """A decoder's pass over some captions: each word's probability, attention and state.

    There are B images, N captions of each, T words and L cells. Values outside the mask are zero.
    With a sentinel, the L cells are followed by one more entry, for looking at no cell.
    """

    tokens: Tensor  # (B, N, T), including the end token
    mask: Tensor  # (B, N, T), true for real tokens and false for padding
    log_prob: Tensor  # (B, N, T), each token's log-probability
    mean_log_prob: Tensor  # (B, N, T), the mean over the vocabulary, for label smoothing
    log_alpha: Tensor  # (B, N, T, L), the log of the attention distribution
    weights: Tensor  # (B, N, T, L), what was read: alpha, or one-hot for a picked cell
    log_pick: Tensor  # (B, N, T), the log-probability of the cell that was picked
    gate: Tensor  # (B, N, T), the factor on the context
    hidden: Tensor | None = None  # (B, N, T, H), the state before the word's cell was read

    def map(self, function: Callable[[Tensor], Tensor]) -> "Trace":
        """Applies `function` to every tensor of the trace."""
        return tree_map_only(Tensor, function, self)

    def masked(self) -> "Trace":
        """Returns the trace with everything outside the mask set to zero."""
        padding = {3: ~self.mask, 4: ~self.mask[..., None]}
        return self.map(lambda x: x.masked_fill(padding[x.ndim], 0))


def teacher_force(
    step: Callable[..., Any],
    output: Callable[[Tensor], Tensor],
    memory: Any,
    state: Any,
    tokens: Tensor,
    readout: Readout,
) -> Trace:
    """Calls `step` for each word of `tokens` (B, N, T), and then `output` once on its results.

    The last images and captions leave the loop as they end, so put the longest first.
    """
    real = (tokens != PAD).cpu()
    tokens = to_device(tokens, memory.mean.device)
    previous, steps = F.pad(tokens, (1, -1), value=START), []
    for t in range(int(real.sum(-1).max())):
        images, captions = (real[..., t].nonzero().amax(0) + 1).tolist()
        memory, state = _leading(memory, images), _leading(state, images, captions)
        word = previous[:images, :captions, t]
        state, result, attention = step(memory, state, word, torch.full_like(word, t), readout)
        steps.append((result, *attention[1:]))

    def padded(*column: Tensor) -> Tensor | None:
        """T tensors of (at most B, at most N, ...) -> (B, N, T, ...)."""
        if column[0] is None:
            return None
        b, n, length = tokens.shape
        inner = [0, 0] * (column[0].ndim - 2)
        whole = [F.pad(x, (*inner, 0, n - x.shape[1], 0, b - len(x))) for x in column]
        return torch.stack(whole + [torch.zeros_like(whole[0])] * (length - len(whole)), dim=2)

    results, *details = tree_map(padded, *steps)
    log_probs = word_log_probs(output, results, tokens, real)
    return Trace(tokens, tokens != PAD, *log_probs, *details).masked()


def word_log_probs(
    output: Callable[[Tensor], Tensor], results: Tensor, tokens: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each token's log-probability, and the mean log-probability over the vocabulary.

    The output layer runs on real tokens only. `mask` is on the CPU, so finding them stalls no GPU.
    """
    real = tuple(to_device(mask.nonzero().T, tokens.device))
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
    """Pads each image's captions into one (B, N, T) tensor."""
    longest = max(len(caption) for image in captions for caption in image)
    tokens = np.full((len(captions), max(map(len, captions)), longest), PAD)
    for b, image in enumerate(captions):
        for n, caption in enumerate(image):
            tokens[b, n, : len(caption)] = caption
    return torch.from_numpy(tokens)


def _leading(tree: Any, *sizes: int) -> Any:
    """Cuts the leading axes of every tensor in `tree` down to `sizes`."""

    def cut(x: Tensor) -> Tensor:
        return x if x.shape[: len(sizes)] == sizes else x[tuple(map(slice, sizes))].contiguous()

    return tree_map_only(Tensor, cut, tree)

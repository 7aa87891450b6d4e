"""Teacher forcing: running any decoder on given captions, with the true previous word as input."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map, tree_map_only

from captioning.data.vocabulary import PAD, START
from captioning.model.attention.readouts import Readout
from captioning.model.softmax import word_log_probs
from captioning.system.transfers import to_device

# A CPU compiles and keeps code for each shape of matrix product, so sizes are rounded up to these.
ROWS, IMAGES = 64, 8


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
    step: Callable[..., Any], memory: Any, state: Any, tokens: Tensor, readout: Readout
) -> Trace:
    """Calls a decoder's `step` for each word of `tokens` (B, N, T)."""
    previous = previous_words(tokens, memory.mean.device)
    logits, attention = unroll(step, memory, state, previous, tokens, readout)
    return as_trace(nn.Identity(), logits, attention, tokens)


def previous_words(tokens: Tensor, device: torch.device) -> Tensor:
    """The decoder's input at each position: the start token, and then the caption's words."""
    return to_device(F.pad(tokens, (1, -1), value=START), device)


def unroll(
    step: Callable[..., Any],
    memory: Any,
    state: Any,
    inputs: Tensor,
    tokens: Tensor,
    readout: Readout,
) -> tuple[Any, Any]:
    """Loops over the positions of `tokens`, and returns `step`'s results and attention for each.

    `step` gets one position of `inputs` (B, N, T, ...) at a time, and what it returns is stacked to
    (B, N, T, ...). On a CPU, the last images and captions leave the loop as they end, so put the
    longest first. A GPU would spend more on the slicing than it saves.
    """
    real = (tokens != PAD).cpu()
    b, n, length = tokens.shape
    # At each position, the loop must hold the images and captions up to the last that has a word.
    images = (real.any(1) * torch.arange(1, b + 1)[:, None]).amax(0).tolist()
    captions = (real.any(0) * torch.arange(1, n + 1)[:, None]).amax(0).tolist()
    positions = torch.arange(length, device=inputs.device).expand(b, n, length)

    steps = []
    for t, (word, position) in enumerate(zip(inputs.unbind(2), positions.unbind(2), strict=True)):
        if not images[t]:
            break
        if inputs.is_cpu:
            sizes = min(b, _rounded_up(images[t], IMAGES)), captions[t]
            memory = _leading(memory, sizes[0])
            state, word, position = _leading((state, word, position), *sizes)
        state, result, attention = step(memory, state, word, position, readout)
        steps.append((result, attention._replace(context=None)))

    def stacked(*column: Tensor) -> Tensor | None:
        """T tensors of (at most B, at most N, ...) -> (B, N, T, ...)."""
        if column[0] is None:
            return None
        inner = [0, 0] * (column[0].ndim - 2)
        whole = [
            x if x.shape[:2] == (b, n) else F.pad(x, (*inner, 0, n - x.shape[1], 0, b - len(x)))
            for x in column
        ]
        return torch.stack(whole + [torch.zeros_like(whole[0])] * (length - len(whole)), dim=2)

    return tree_map(stacked, *steps)


def as_trace(
    output: Callable[[Tensor], Tensor], results: Tensor, attention: Any, tokens: Tensor
) -> Trace:
    """Applies the `output` layer to what `unroll` returned, and scores `tokens`."""
    on_device = to_device(tokens, results.device)
    log_probs = score_words(output, results, on_device, (tokens != PAD).cpu())
    return Trace(on_device, on_device != PAD, *log_probs, *attention[1:]).masked()


def score_words(
    output: Callable[[Tensor], Tensor], results: Tensor, tokens: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns `word_log_probs` of ``output(results)``, skipping nearly all the padding.

    `mask` is on the CPU, so that finding the real tokens stalls no GPU. Mask the results with it.
    """
    real_first = mask.flatten().argsort(descending=True, stable=True)
    rows = to_device(real_first[: _rounded_up(int(mask.sum()), ROWS)], tokens.device)
    logits = output(results.flatten(0, -2).index_select(0, rows))
    found = torch.stack(word_log_probs(logits, tokens.flatten()[rows]), dim=-1)
    found = found.new_zeros(mask.numel(), 2).index_copy(0, rows, found).view(*mask.shape, 2)
    return found[..., 0], found[..., 1]


def pad(captions: Sequence[Sequence[Sequence[int] | np.ndarray]]) -> Tensor:
    """Pads each image's captions into one (B, N, T) tensor."""
    longest = max(len(caption) for image in captions for caption in image)
    tokens = np.full((len(captions), max(map(len, captions)), longest), PAD)
    for b, image in enumerate(captions):
        for n, caption in enumerate(image):
            tokens[b, n, : len(caption)] = caption
    return torch.from_numpy(tokens)


def _rounded_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


def _leading(tree: Any, *sizes: int) -> Any:
    """Cuts the leading axes of every tensor in `tree` down to `sizes`."""

    def cut(x: Tensor) -> Tensor:
        return x if x.shape[: len(sizes)] == sizes else x[tuple(map(slice, sizes))].contiguous()

    return tree_map_only(Tensor, cut, tree)

"""Teacher forcing: run the decoder along given captions, with next to no work on padding."""

import torch
from torch import Tensor
from torch.nn import functional as F

from captioning.attention.readouts import Readout
from captioning.model.decoder import Decoder, State, Trace, Word
from captioning.tokens import PAD, START


def teacher_force(
    decoder: Decoder, features: Tensor, tokens: Tensor, readout: Readout, copies: int = 1
) -> Trace:
    """Score `tokens` (B, N, T), which end in the end token and are padded.

    Each word's step covers only the first images and caption slots that still have a word, so
    a batch sorted longest first wastes least. The tokens stay on the CPU, where those shapes are
    worked out without waiting for a GPU.

    With `copies`, each caption is run that many times in adjacent slots, under one dropout mask.
    """
    tokens = tokens.repeat_interleave(copies, dim=1)
    shapes, covered = _rectangles(tokens != PAD)
    real = (tokens.flatten()[covered] != PAD).nonzero()[:, 0]
    tokens, covered, real = (
        x.to(features.device, non_blocking=True) for x in (tokens, covered, real)
    )

    previous = F.pad(tokens, (1, -1), value=START).flatten()[covered]
    words = decoder.embed(previous, copies)
    pieces = zip(*(x.split([b * n for b, n in shapes]) for x in words), strict=True)

    memory = decoder.prepare(features)
    state = decoder.start(memory, tokens.shape[1])
    steps = []
    for t, ((b, n), piece) in enumerate(zip(shapes, pieces, strict=True)):
        if b < len(memory.values):
            memory = memory[:b]
        state = State(state.hidden[:b, :n], state.cell[:b, :n])
        word = Word(*(x.unflatten(0, (b, n)) for x in piece))
        state, glance = decoder.step(memory, state, word, t, readout)
        steps.append([x.flatten(0, 1) for x in (state.hidden, *glance)])

    hidden, context, *looks = (
        torch.cat(column).index_select(0, real) for column in zip(*steps, strict=True)
    )
    places = covered[real]
    deep = decoder.emit(words.embedding.index_select(0, real), hidden, context, copies)
    log_probs = decoder.output.log_probs(deep, tokens.flatten()[places])

    def padded(x: Tensor) -> Tensor:
        blank = x.new_zeros(tokens.numel(), *x.shape[1:])
        return blank.index_copy(0, places, x).unflatten(0, tokens.shape)

    return Trace(tokens, tokens != PAD, *map(padded, (*log_probs, *looks)))


def _rectangles(mask: Tensor) -> tuple[list[tuple[int, int]], Tensor]:
    """Each word's (images, slots), and their flat places in `mask` (B, N, T), word by word."""
    places = torch.arange(mask.numel()).view_as(mask)
    shapes, covered = [], []
    for t in range(mask.shape[-1]):
        if len(live := mask[..., t].nonzero()):
            b, n = (live.amax(0) + 1).tolist()
            shapes.append((b, n))
            covered.append(places[:b, :n, t].flatten())
    return shapes, torch.cat(covered)

"""Beam search over many images at once. Greedy search is a beam of one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from captioning.attention.readouts import Readout
from captioning.model.decoder import Decoder, State
from captioning.model.trace import Trace
from captioning.tokens import END, PAD, START, UNKNOWN


@torch.no_grad()
def beam_search(
    decoder: Decoder,
    features: Tensor,
    readout: Readout,
    beam: int,
    max_words: int,
    length_penalty: float,
    no_repeat: int | None = None,
    prefix: Sequence[int] = (),
    visible: Tensor | None = None,
) -> Trace:
    """Each image's `beam` captions, the best first.

    A caption that ends keeps its slot, so the beam narrows until all have ended, and then the
    image leaves the batch. Captions cut off at `max_words` rank below those that ended. Slots
    for which no distinct caption exists have an empty mask. With `no_repeat`, no phrase of that
    many words comes twice. Every caption starts with `prefix`, and sees the `visible` cells alone.
    """
    memory = decoder.prepare(features, visible)
    state = decoder.start(memory, 1)
    images = torch.arange(len(features), device=features.device)  # those still in the batch
    token = torch.full_like(images, START)[:, None]
    total = torch.full((len(images), beam), -math.inf, dtype=decoder.exact, device=images.device)
    total[:, 0] = 0  # there is one empty caption to go on from; the other slots are vacant
    so_far: Trace | None = None
    finished: list[tuple[Tensor, Trace]] = []

    for t in range(max_words):
        state, glance, log_probs = decoder.next_word(memory, state, token, t, readout)
        mean_log_prob = log_probs.mean(-1)
        if t < len(prefix):
            log_probs[..., : prefix[t]] = log_probs[..., prefix[t] + 1 :] = -math.inf
        else:
            _forbid_non_words(log_probs, t)
            if no_repeat and so_far:
                _forbid_repeats(log_probs, so_far.tokens, no_repeat)
        parent, token, log_prob = _best_words(log_probs, total, _has_ended(token))

        total = _take(total, parent) + log_prob
        token = token.where(total.isfinite(), PAD)
        state = State(*(_take(x, parent) for x in state))
        looks = mean_log_prob, glance.log_alpha, glance.weights, glance.log_pick, glance.gate
        newest = Trace(token, token != PAD, log_prob, *(_take(x, parent) for x in looks))
        so_far = _extended(so_far, parent, newest)

        done = _has_ended(token).all(1) | (t == max_words - 1)
        if done.any():
            so_far.mask[total.isinf()] = False  # a vacant slot has a parent's words, but no caption
            finished.append((images[done], Trace(*(x[done] for x in so_far))))
            if done.all():
                break
            images, token, total, memory = (
                images[~done],
                token[~done],
                total[~done],
                memory.of(~done),
            )
            state, so_far = State(*(x[~done] for x in state)), Trace(*(x[~done] for x in so_far))

    return _ranked(_gathered(finished, len(features)).masked(), length_penalty)


def _forbid_non_words(log_probs: Tensor, t: int) -> None:
    """Rules out, in place, the tokens that are not words, and an end before any word."""
    log_probs[..., [PAD, START, UNKNOWN, END] if t == 0 else [PAD, START, UNKNOWN]] = -math.inf


def _forbid_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Rules out, in place, each word that would complete a phrase of `size` for the second time."""
    if (length := tokens.shape[-1]) >= size:
        phrases = tokens.unfold(-1, size, 1)  # (B, N, length - size + 1, size)
        begun_again = (phrases[..., :-1] == tokens[..., None, length - size + 1 :]).all(-1)
        log_probs.scatter_(-1, phrases[..., -1].where(begun_again, PAD), -math.inf)


def merit(trace: Trace, length_penalty: float) -> Tensor:
    """(B, N), what ranks captions: ``log p / length ** length_penalty``, the end counted."""
    return trace.log_prob.sum(-1) / trace.mask.sum(-1).clamp(min=1) ** length_penalty


def _has_ended(token: Tensor) -> Tensor:
    return (token == END) | (token == PAD)


def _best_words(log_probs: Tensor, total: Tensor, ended: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The best continuations, one for each slot: their parents, tokens and log-probabilities."""
    beam = total.shape[1]
    log_prob, token = log_probs.topk(min(beam, log_probs.shape[-1]))  # (B, N, K)
    # A caption that has ended can go on in one way only: by padding, at no cost.
    token[ended], log_prob[ended] = PAD, -math.inf
    log_prob[..., 0][ended] = 0
    totals = total[..., None] + log_prob
    keeps_its_slot = ended[..., None] & totals.isfinite()
    chosen = totals.masked_fill(keeps_its_slot, math.inf).flatten(1).topk(beam).indices
    token, log_prob = (x.expand_as(totals).flatten(1).gather(1, chosen) for x in (token, log_prob))
    return chosen // totals.shape[-1], token, log_prob


def _take(x: Tensor, slots: Tensor) -> Tensor:
    """Each image's given `slots` (B, N) of `x` (B, N or 1, ...)."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x.expand(*slots.shape, *x.shape[2:])[rows, slots]


def _extended(so_far: Trace | None, parent: Tensor, newest: Trace) -> Trace:
    """Each parent's words, and one more."""
    word = Trace(*(x[:, :, None] for x in newest))
    if so_far is None:
        return word
    pairs = zip(so_far, word, strict=True)
    return Trace(*(torch.cat([_take(old, parent), new], dim=2) for old, new in pairs))


def _gathered(finished: list[tuple[Tensor, Trace]], count: int) -> Trace:
    """The images in their first order, padded to the length of those that finished last."""
    whole = Trace(*(x.new_zeros(count, *x.shape[1:]) for x in finished[-1][1]))
    for images, trace in finished:
        for column, part in zip(whole, trace, strict=True):
            column[images, :, : part.shape[2]] = part
    return whole


def _ranked(trace: Trace, length_penalty: float) -> Trace:
    """Captions that ended, then those cut off, then vacant slots; each kind by merit."""
    by_merit = merit(trace, length_penalty).argsort(dim=1, descending=True, stable=True)
    standing = (trace.tokens == END).any(-1).int() + trace.mask.any(-1).int()
    by_standing = _take(standing, by_merit).argsort(dim=1, descending=True, stable=True)
    return Trace(*(_take(x, _take(by_merit, by_standing)) for x in trace))

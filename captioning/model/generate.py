"""Writing captions with any decoder: beam search and sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, stack
from torch.nn import functional as F

from captioning.data.vocabulary import END, PAD, START, UNKNOWN
from captioning.model.attention.readouts import Pick, Readout, draw
from captioning.model.decoder import Decoder, Memory, State
from captioning.model.trace import Trace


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


def penalised_log_prob(trace: Trace, length_penalty: float) -> Tensor:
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
    """Captions that ended, then those cut off, then vacant slots; each kind by score."""
    by_score = penalised_log_prob(trace, length_penalty).argsort(
        dim=1, descending=True, stable=True
    )
    standing = (trace.tokens == END).any(-1).int() + trace.mask.any(-1).int()
    by_standing = _take(standing, by_score).argsort(dim=1, descending=True, stable=True)
    return Trace(*(_take(x, _take(by_score, by_standing)) for x in trace))


@torch.no_grad()
def sample_captions(
    decoder: Decoder, features: Tensor, readout: Readout, count: int, max_words: int
) -> Trace:
    """`count` independent captions of each image. Unlike the search's, they may be any tokens.

    The padding token alone is never drawn, as a caption with it could not be replayed.
    """
    memory = decoder.prepare(features)
    state = decoder.start(memory, count)
    token = torch.full((len(features), count), START, device=features.device)
    going = torch.ones_like(token, dtype=torch.bool)
    steps = []
    for t in range(max_words):
        state, glance, log_probs = decoder.next_word(memory, state, token, t, readout)
        mean_log_prob = log_probs.mean(-1)
        log_probs[..., PAD] = -math.inf
        token = draw(log_probs, 1)[..., 0].where(going, PAD)
        log_prob = log_probs.gather(-1, token[..., None])[..., 0]
        looks = glance.log_alpha, glance.weights, glance.log_pick, glance.gate
        steps.append(Trace(token, going, log_prob, mean_log_prob, *looks))
        if not (going := going & (token != END)).any():
            break
    return Trace(*(torch.stack(column, dim=2) for column in zip(*steps, strict=True))).masked()


@dataclass(frozen=True)
class _Again(Readout):
    """Reads what was read before, even if that was sampled."""

    weights: Tensor

    def __call__(self, log_alpha: Tensor, position: Tensor) -> Pick:
        return Pick.mixture(self.weights)


def rivals(decoder: Decoder, memory: Memory, trace: Trace, count: int) -> tuple[Tensor, Tensor]:
    """At each word of `trace`, the likeliest tokens and their probabilities: (B, N, T, count)."""
    state = decoder.start(memory, trace.tokens.shape[1])
    steps = []
    for t, previous in enumerate(F.pad(trace.tokens, (1, -1), value=START).unbind(-1)):
        readout = _Again(trace.weights[:, :, t])
        state, _, log_probs = decoder.next_word(memory, state, previous, t, readout)
        log_probs[..., [PAD, START, UNKNOWN]] = -math.inf
        steps.append(log_probs.topk(min(count, log_probs.shape[-1] - 3)))
    log_probs, tokens = (stack(column, dim=2) for column in zip(*steps, strict=True))
    return tokens, log_probs.exp()

"""Writing captions with any decoder: beam search and sampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from captioning.data.vocabulary import END, PAD, START, UNKNOWN
from captioning.model.attention.readouts import Readout, draw
from captioning.model.decoder import Decoder
from captioning.model.teacher_forcing import Trace

NOT_WORDS = [PAD, START, UNKNOWN]


class Hypotheses(NamedTuple):
    """What beam search found, with the likeliest tokens at each position."""

    trace: Trace
    alternatives: Tensor  # (B, N, T, K)
    alternative_log_probs: Tensor  # (B, N, T, K)
    banned: Tensor  # (B, N, T, K): whether each was ruled out as a repeat


def sample_captions(
    decoder: Decoder, features: Tensor, readout: Readout, count: int, max_words: int
) -> Trace:
    """Samples `count` captions of each image. Any token but padding may be drawn.

    Unlike beam search, it keeps the gradient, for self-critical training.
    """
    memory = decoder.prepare_for(readout, features)
    state = decoder.start(memory, count)
    token = torch.full((len(features), count), START, device=features.device)
    going = torch.ones_like(token, dtype=torch.bool)
    steps = []
    for t in range(max_words + 1):  # the last is for the end token
        position = torch.full_like(token, t)
        state, logits, attention = decoder.step(memory, state, token, position, readout)
        log_probs = logits.log_softmax(-1, dtype=memory.mean.dtype)
        token = (draw(log_probs[..., PAD + 1 :], 1)[..., 0] + PAD + 1).where(going, PAD)
        log_prob = log_probs.gather(-1, token[..., None])[..., 0]
        steps.append(Trace(token, going, log_prob, log_probs.mean(-1), *attention[1:]))
        going = going & (token != END)
        if not going.any():
            break
    return _map_tensors(lambda *column: torch.stack(column, dim=2), *steps).masked()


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
    alternatives: int = 0,
    ban: Callable[[Tensor], Tensor] | None = None,
) -> Hypotheses:
    """Returns `beam` captions of each image, the best first. A beam of one is greedy search.

    Each image has `beam` slots. A caption that ends keeps its slot, so the beam narrows. Once all
    its captions have ended, the image leaves the batch. A caption that is cut off at `max_words`
    ranks below those that ended. If there are fewer distinct captions than slots, the spare slots
    have an empty mask. The trace has no `hidden`.

    With `no_repeat`, no phrase of that many words occurs twice. `ban` maps the captions so far to
    further tokens that may not come next. Every caption starts with `prefix`, and sees only the
    `visible` cells.
    """
    memory = decoder.prepare_for(readout, features, visible)
    state = decoder.start(memory, 1)
    images = torch.arange(len(features), device=features.device)  # those still in the batch
    token = torch.full_like(images, START)[:, None]
    total = memory.mean.new_full((len(images), beam), -math.inf)
    total[:, 0] = 0  # there is one empty caption to go on from; the other slots are vacant
    so_far: Hypotheses | None = None
    finished: list[tuple[Tensor, Hypotheses]] = []

    for t in range(max_words + 1):  # the last is for the end token
        position = torch.full_like(token, t)
        state, logits, attention = decoder.step(memory, state, token, position, readout)
        log_probs = logits.log_softmax(-1, dtype=memory.mean.dtype)
        details = log_probs.mean(-1), *attention._replace(hidden=None)[1:]
        rivals, rival_log_probs = _likeliest(log_probs, alternatives)
        if so_far and t >= len(prefix):
            if no_repeat:
                _forbid_repeats(log_probs, so_far.trace.tokens, no_repeat)
            if ban:
                log_probs.scatter_(-1, ban(so_far.trace.tokens), -math.inf)
        likeliest = rivals, rival_log_probs, log_probs.gather(-1, rivals) < rival_log_probs
        if t < len(prefix):
            log_probs[..., : prefix[t]] = log_probs[..., prefix[t] + 1 :] = -math.inf
        else:
            log_probs[..., NOT_WORDS if t else [*NOT_WORDS, END]] = -math.inf
        ended = _has_ended(token)
        if t == max_words:  # a caption ends here if that is its likeliest token, or is cut off
            ended |= log_probs.argmax(-1) != END
            log_probs[..., END + 1 :] = -math.inf
        parent, token, log_prob = _best_words(log_probs, total, ended)

        total, state, details, likeliest = reorder((total, state, details, likeliest), parent)
        total = total + log_prob
        token = token.where(total.isfinite(), PAD)
        newest = Hypotheses(Trace(token, token != PAD, log_prob, *details), *likeliest)
        so_far = _extended(so_far, parent, newest)

        done = _has_ended(token).all(1)
        if done.any():
            so_far.trace.mask[total.isinf()] = False  # a vacant slot holds its parent's words
            finished.append(_select((images, so_far), done))
            if done.all():
                break
            going = _select((images, token, total, memory, state, so_far), ~done)
            images, token, total, memory, state, so_far = going

    return _ranked(_gathered(finished, len(features)), length_penalty)


def reorder(tree: Any, slots: Tensor) -> Any:
    """Selects the entries `slots` (B, N) of each image, from every (B, N or 1, ...) in `tree`."""
    rows = slots + slots.shape[1] * torch.arange(len(slots), device=slots.device)[:, None]

    def take(x: Tensor) -> Tensor:
        shape = (*slots.shape, *x.shape[2:])
        return x.expand(shape).flatten(0, 1).index_select(0, rows.flatten()).view(shape)

    return tree_map_only(Tensor, take, tree)


def _map_tensors(function: Callable[..., Tensor], *trees: Any) -> Any:
    """Calls `function` on the matching tensors of several trees. A None stays None."""
    return tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def _select(tree: Any, images: Tensor) -> Any:
    index = images.nonzero()[:, 0]
    return tree_map_only(Tensor, lambda x: x.index_select(0, index), tree)


def _likeliest(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` likeliest words, which may include the end, and their log-probabilities."""
    words = log_probs.clone() if count else log_probs[..., :0]
    if count:
        words[..., NOT_WORDS] = -math.inf
    values, tokens = words.topk(min(count, log_probs.shape[-1] - len(NOT_WORDS)))
    return tokens, values


def _forbid_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Rules out, in place, each word that would complete a phrase of `size` for the second time."""
    length = tokens.shape[-1]
    if length >= size:
        phrases = tokens.unfold(-1, size, 1)  # (B, N, length - size + 1, size)
        begun_again = (phrases[..., :-1] == tokens[..., None, length - size + 1 :]).all(-1)
        log_probs.scatter_(-1, phrases[..., -1].where(begun_again, PAD), -math.inf)


def penalised_log_prob(trace: Trace, length_penalty: float) -> Tensor:
    """``log p / length ** length_penalty``, (B, N), which ranks captions. The end token counts."""
    return trace.log_prob.sum(-1) / trace.mask.sum(-1).clamp(min=1) ** length_penalty


def _has_ended(token: Tensor) -> Tensor:
    return (token == END) | (token == PAD)


def _best_words(log_probs: Tensor, total: Tensor, ended: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Picks the best continuation for each slot. Returns parents, tokens and log-probabilities."""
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


def _extended(so_far: Hypotheses | None, parent: Tensor, newest: Hypotheses) -> Hypotheses:
    """Appends each slot's newest word to the words of its parent."""
    word = _map_tensors(lambda x: x[:, :, None], newest)
    if so_far is None:
        return word
    return _map_tensors(lambda *both: torch.cat(both, dim=2), reorder(so_far, parent), word)


def _gathered(finished: list[tuple[Tensor, Hypotheses]], count: int) -> Hypotheses:
    """Puts the finished images back in their original order, padded to the longest caption."""
    images, parts = zip(*finished, strict=True)

    def gather(*pieces: Tensor) -> Tensor:
        whole = pieces[-1].new_zeros(count, *pieces[-1].shape[1:])
        for rows, piece in zip(images, pieces, strict=True):
            whole[rows, :, : piece.shape[2]] = piece
        return whole

    found = _map_tensors(gather, *parts)
    return found._replace(trace=found.trace.masked())


def _ranked(found: Hypotheses, length_penalty: float) -> Hypotheses:
    """Sorts by score, with captions that ended before those cut off, and vacant slots last."""
    scores = penalised_log_prob(found.trace, length_penalty)
    found = reorder(found, scores.argsort(dim=1, descending=True, stable=True))
    kind = (found.trace.tokens == END).any(-1).int() + found.trace.mask.any(-1).int()
    return reorder(found, kind.argsort(dim=1, descending=True, stable=True))

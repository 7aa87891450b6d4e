"""Beam search over many images at once. Greedy search is a beam of one."""

import math

import torch
from torch import Tensor

from captioning.attention.readouts import Readout
from captioning.model.decoder import Decoder, State, Trace
from captioning.tokens import END, PAD, START, UNKNOWN


@torch.no_grad()
def beam_search(
    decoder: Decoder,
    features: Tensor,
    readout: Readout,
    beam: int,
    max_words: int,
    length_penalty: float,
) -> Trace:
    """Each image's `beam` captions, the best first.

    A caption that ends keeps its slot, so the beam narrows until all have ended, and then the
    image leaves the batch. Captions cut off at `max_words` rank below those that ended. Slots
    for which no distinct caption exists have an empty mask.
    """
    memory = decoder.prepare(features)
    state = decoder.start(memory, 1)
    images = torch.arange(len(features), device=features.device)  # those still in the batch
    token = torch.full_like(images, START)[:, None]
    total = torch.zeros_like(token, dtype=decoder.output.weight.dtype)
    ended = torch.zeros_like(token, dtype=torch.bool)
    history: list[tuple[Tensor, Tensor, list[Tensor]]] = []

    for t in range(max_words):
        word = decoder.embed(token)
        state, glance = decoder.step(memory, state, word, t, readout)
        logits = decoder.output(decoder.emit(word.embedding, state.hidden, glance.context))
        log_probs = logits.log_softmax(-1, dtype=total.dtype)
        mean_log_prob = log_probs.mean(-1)
        for banned in (PAD, START, UNKNOWN, END) if t == 0 else (PAD, START, UNKNOWN):
            log_probs[..., banned] = -math.inf

        parent, token, log_prob = _extend(log_probs, total, ended, beam)
        rows = torch.arange(len(images), device=images.device)[:, None]
        total = total[rows, parent] + log_prob
        ended = (token == END) | (token == PAD)
        looks = (mean_log_prob, glance.log_alpha, glance.weights, glance.gate)
        history.append((images, parent, [token, log_prob, *(x[rows, parent] for x in looks)]))

        going = (~ended.all(1)).nonzero()[:, 0]
        if len(going) == 0:
            break
        state = State(*(x[rows, parent][going] for x in state))
        if len(going) < len(images):
            memory = memory[going]
            images, token, total, ended = (x[going] for x in (images, token, total, ended))

    return _ranked(_backtrack(history), length_penalty)


def ranking_score(trace: Trace, length_penalty: float) -> Tensor:
    """(B, N): ``log p / length ** length_penalty``, the end token counted."""
    return trace.log_prob.sum(-1) / trace.mask.sum(-1).clamp(min=1) ** length_penalty


def _extend(
    log_probs: Tensor, total: Tensor, ended: Tensor, beam: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The best `beam` continuations: each one's parent slot, token and log-probability."""
    best, tokens = log_probs.topk(min(beam, log_probs.shape[-1]))  # (B, N, K)
    best = best.masked_fill(ended[..., None], -math.inf)
    priority = total[..., None] + best
    priority[..., 0].masked_fill_(ended & total.isfinite(), math.inf)  # it keeps its slot
    priority, chosen = priority.flatten(1).topk(min(beam, priority[0].numel()))
    token = tokens.flatten(1).gather(1, chosen).masked_fill(priority.isinf(), PAD)
    log_prob = best.flatten(1).gather(1, chosen).masked_fill(priority == math.inf, 0)
    return chosen // best.shape[-1], token, log_prob.masked_fill(priority == -math.inf, -math.inf)


def _backtrack(history: list[tuple[Tensor, Tensor, list[Tensor]]]) -> Trace:
    """Follow each final slot's parents to the first word, carrying the maps along."""
    everyone, _, first = history[0]
    width = history[-1][1].shape[1]
    columns = [x.new_zeros(len(everyone), width, len(history), *x.shape[2:]) for x in first]
    slot = torch.arange(width, device=everyone.device).repeat(len(everyone), 1)
    for t, (images, parent, record) in reversed(list(enumerate(history))):
        rows = torch.arange(len(images), device=images.device)[:, None]
        own = slot[images]
        for column, values in zip(columns, record, strict=True):
            column[images, :, t] = values[rows, own]
        slot[images] = parent[rows, own]
    tokens, log_prob, *_ = columns
    mask = (tokens != PAD) & log_prob.isfinite().all(-1, keepdim=True)
    for column in columns:
        column[~mask] = 0
    return Trace(tokens, mask, *columns[1:])


def _ranked(trace: Trace, length_penalty: float) -> Trace:
    by_score = ranking_score(trace, length_penalty).argsort(dim=1, descending=True, stable=True)
    standing = (trace.tokens == END).any(-1).int() + trace.mask.any(-1).int()
    by_standing = standing.gather(1, by_score).argsort(dim=1, descending=True, stable=True)
    rows = torch.arange(len(by_score), device=by_score.device)[:, None]
    return Trace(*(x[rows, by_score.gather(1, by_standing)] for x in trace))

"""The tests of one caption: what its words lose when the pixels, the map or the cells change.

docs/faithfulness.md describes each.
"""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from captioning.encoders.tiles import areas, grid_boxes
from captioning.inference.attribution import BoxMasks, Probe, Words

ORDERS = ("attention", "gradient", "random")
SHARES = (0.1, 0.25, 0.5)  # of the pixels; the curves also have the ends, 0 and 1
SHUFFLES = 8

Measures = dict[tuple[str, str], Tensor]  # by test and variant, with a row for each word


@torch.no_grad()
def on_pixels(
    probe: Probe,
    image: Tensor,
    features: Tensor,
    words: list[int],
    random: np.random.Generator,
    occlusion: bool,
    integrated_gradients: bool,
) -> Measures:
    """Runs the tests that change `image` and encode it again. `features` are of the original.

    The last two arguments say whether to compare the attention with those slow attributions too.
    """
    encoder, own = probe.encoder, probe.on_features(features)
    free, held = probe.steadied(own)
    boxes, cells = BoxMasks(encoder.boxes, image), encoder.shape[0] * encoder.shape[1]
    alpha, saliency = own.alpha[0, words, :cells], held.saliency(image, words)
    # The jitter breaks ties, which would otherwise favour the top of the picture.
    jittered = alpha * alpha.new_tensor(random.uniform(1, 1.001, cells))
    lattice = BoxMasks(grid_boxes(*encoder.shape[:2]), image)
    scores = {
        "attention": boxes.spread(jittered),
        "gradient": lattice.spread(lattice.sums(saliency)),
        "random": boxes.spread(jittered[:1, random.permutation(cells).tolist()]),
    }
    attributions = {"gradient": boxes.sums(saliency) / boxes.areas}
    if occlusion:
        attributions["occlusion"] = free.occlusion(image, boxes)[words]
    if integrated_gradients:
        attributions["integrated-gradients"] = held.integrated_gradients(image, words, boxes)
    return {
        **_curves(free, image, words, scores),
        **_outside_the_box(probe.holding(own.weights), image, words, boxes, jittered.argmax(1)),
        **{("agreement", name): _spearman(alpha, x) for name, x in attributions.items()},
    }


@torch.no_grad()
def in_the_decoder(
    probe: Probe, features: Tensor, words: list[int], random: np.random.Generator
) -> Measures:
    """Runs the tests that need only the decoder. `features` are of this picture and another."""
    both = probe.on_features(features)
    free, _ = probe.steadied(Words(*(x[:1] for x in both)))
    return {
        **_other_maps(probe, features[:1], both.weights, words, random),
        **_sources(free, features, words),
    }


def _curves(
    probe: Probe, image: Tensor, words: list[int], scores: Mapping[str, Tensor]
) -> Measures:
    """Deletion and insertion (Petsiuk et al. 2018), in the order of the pixels' `scores`.

    A score is (W, S, S), or (1, S, S) if the words share it.
    """
    pixels = torch.cat(list(scores.values()))
    ranks = pixels.flatten(1).argsort(descending=True, stable=True).argsort().view_as(pixels)
    first = torch.stack([ranks < share * ranks[0].numel() for share in SHARES], dim=1)
    ends = torch.stack([ranks[0] < 0, ranks[0] >= 0])
    masks = torch.cat([ends, torch.cat([first, ~first], dim=1).flatten(0, 1)])
    log_probs = probe.greyed(image, [masks])[:, words]
    lost = log_probs[0] - log_probs  # (masks, W)
    none, everything = lost[:2, :, None]
    orders = lost[2:].unflatten(0, (len(pixels), -1)).split([len(x) for x in scores.values()])
    measures = {}
    for order, table in zip(scores, orders, strict=True):
        own = table.expand(len(words), -1, -1).diagonal(dim1=0, dim2=2).T  # each word's own masks
        deleted, inserted = own.chunk(2, dim=1)
        measures["deletion", order] = deleted[:, 0]
        measures["insertion", order] = inserted[:, 0]
        measures["deletion_curve", order] = torch.cat([none, deleted, everything], dim=1)
        measures["insertion_curve", order] = torch.cat([everything, inserted, none], dim=1)
    for rival in ORDERS[1:]:
        measures["attention_over", rival] = (
            measures["deletion", "attention"] - measures["deletion", rival]
        )
    return measures


def _outside_the_box(
    probe: Probe, image: Tensor, words: list[int], boxes: BoxMasks, top: Tensor
) -> Measures:
    """How much each word's log-probability changes when all but its `top` cell's box is grey."""
    outside = ~boxes.inside(top)
    log_probs = probe.greyed(image, [torch.cat([torch.zeros_like(outside[:1]), outside])])[:, words]
    shares = image.new_tensor(areas(probe.encoder.boxes)).flatten()
    return {
        ("box", "outside"): (log_probs[0] - log_probs[1:].diagonal()).abs(),
        ("box", "area"): shares[top],
    }


def _other_maps(
    probe: Probe, features: Tensor, weights: Tensor, words: list[int], random: np.random.Generator
) -> Measures:
    """What each word loses when its own map is replaced by a uniform, shuffled or foreign one.

    `weights` (2, T, L) are the maps of this image and of another.
    """
    cells = features.shape[1] * features.shape[2]
    own, others = weights[:, words]
    variants = own[:, None].repeat(1, 3 + SHUFFLES, 1)  # the first stays as it is
    variants[:, 1] = others
    variants[:, 2, :cells] = own[:, :cells].mean(1, keepdim=True)
    shuffles = np.stack([random.permutation(cells) for _ in range(SHUFFLES)])
    variants[:, 3:, :cells] = own[:, torch.from_numpy(shuffles).to(own.device)]
    maps = weights[0].repeat(*variants.shape[:2], 1, 1)  # (W, variants, T, L)
    for n, word in enumerate(words):
        maps[n, :, word] = variants[n]
    maps = maps.flatten(0, 1)
    found = probe.holding(maps).on_features(features.expand(len(maps), -1, -1, -1)).log_prob
    log_probs = found[:, words].unflatten(0, variants.shape[:2]).diagonal(dim1=0, dim2=2)
    lost = log_probs[0] - log_probs  # (variants, W)
    return {
        ("replaced_map", "uniform"): lost[2],
        ("replaced_map", "shuffled"): lost[3:].mean(0),
        ("replaced_map", "other_image"): lost[1],
    }


def _sources(probe: Probe, features: Tensor, words: list[int]) -> Measures:
    """What each word loses when the first state, the cells or both come from another picture.

    The word's probability is then divided among those sources by their Shapley values.
    """
    log_probs = probe.on_features(features[[0, 0, 1, 1]], features[[0, 1, 0, 1]]).log_prob[:, words]
    lost = log_probs[0] - log_probs
    both, cells, first_state, neither = log_probs.exp()
    return {
        ("swapped", "first_state"): lost[1],
        ("swapped", "cells"): lost[2],
        ("swapped", "both"): lost[3],
        ("sources", "first_state"): (both - cells + first_state - neither) / 2,
        ("sources", "cells"): (both - first_state + cells - neither) / 2,
        ("sources", "sentence"): neither,
    }


def _spearman(first: Tensor, second: Tensor) -> Tensor:
    """Spearman's rank correlation of each pair of rows. A constant row scores 0."""
    ranks = (torch.from_numpy(rankdata(x.cpu().numpy(), axis=1)) for x in (first, second))
    ours, theirs = (x - x.mean(1, keepdim=True) for x in ranks)
    return torch.cosine_similarity(ours, theirs)

"""Whether a word depends on the place that its attention map shows.

The model captions each photograph, and is then led through that caption again under changes to
the pixels, the map or the cells. docs/faithfulness.md describes each test.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from captioning.config.options import PrecisionName, check_range
from captioning.data.screening import Photo
from captioning.encoders.encoder import Encoder
from captioning.encoders.tiles import areas, grid_boxes
from captioning.evaluation.decoding import decode
from captioning.evaluation.grounding import object_words
from captioning.evaluation.splits import open_split
from captioning.evaluation.statistics import over_images
from captioning.inference.attribution import BoxMasks, Probe, Words
from captioning.inference.captioner import Captioner, load
from captioning.model.attention.readouts import find_readout
from captioning.runs.formats import write_record
from captioning.runs.models import model_file
from captioning.system.console import log, progress, reporting
from captioning.system.errors import CaptioningError
from captioning.system.files import content_hash

ORDERS = ("attention", "gradient", "random")
SHARES = (0.1, 0.25, 0.5)  # of the pixels; the curves also have the ends, 0 and 1
WORDS_PER_IMAGE = {"object": 2, "other": 1}  # at most
SHUFFLES = 8
STEPS = 8  # of integrated gradients
AGREEMENT_EVERY = 4  # images; occlusion and integrated gradients cost twice all the rest
GPU_IMAGES = 300
CPU_FLOPS = 3e11  # of one pass over a CPU's sample, whose tests then take a few minutes

Measures = dict[tuple[str, str], Tensor]  # by test and variant, with a row for each word


@reporting()
def faithfulness(
    model: Captioner | str | Path,
    split: Literal["val", "test", "all"] = "test",
    *,
    data: str | Path | None = None,
    limit: int | None = None,
    beam: int | None = None,
    readout: str | None = None,
    device: str = "auto",
    encoder_weights: str | Path | None = None,
    precision: PrecisionName | None = None,
    trust: bool = False,
    out: str | Path | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Test the maps of a model, loaded or named, on `limit` images of a split.

    The result is also saved in the folder `out`, which for a named model is by default where
    `evaluate` writes. The other arguments are those of `evaluate`.
    """
    if limit is not None:
        check_range("limit", limit)
    name = None if isinstance(model, Captioner) else model
    if not isinstance(model, Captioner):
        model = load(
            model, device=device, encoder_weights=encoder_weights, precision=precision, trust=trust
        )
    beam, readout = model.decoding(beam, readout)
    limit = limit or _usual_limit(model.encoder)
    opened = open_split(
        "faithfulness", model, name, split, data, beam, readout, precision, out, reading, limit + 1
    )
    if len(opened.photos) < 2:
        raise CaptioningError(
            f"{opened.dataset.origin} has one {split} image, and the tests swap in a second. "
            "Try --split all."
        )
    photos, others = opened.photos[:limit], [*opened.photos[1:], opened.photos[0]]
    opened.cache.fill({photo.key: photo.path for photo in photos})
    names = object_words(opened.dataset.instances, [photo.example.id for photo in photos])
    found = []
    log.info("Testing the maps of %d images; --limit sets their number.", len(photos))
    with torch.random.fork_rng(devices=[]):
        captions = decode(model, photos, opened.cache, beam, readout)
        for n, caption in enumerate(progress(captions, "Testing", "image")):
            random = np.random.default_rng(n)
            kinds = _sample(
                len(caption.words), {m.position for m in names.find(caption.words)}, random
            )
            tokens = model.vocabulary.encode(caption.words[: max(kinds) + 1], max(kinds) + 1)
            probe = Probe(model, tokens, find_readout(readout))
            measures = _test(
                probe, photos[n], others[n], list(kinds), random, n % AGREEMENT_EVERY == 0
            )
            found.append((list(kinds.values()), {k: x.cpu().numpy() for k, x in measures.items()}))
    result = {"split": split, "images": len(photos), "beam": beam, "readout": readout}
    result |= _summary(found)
    if out or name:
        file = opened.stem.with_name(f"{opened.stem.name}-faithfulness.json")
        write_record(file, result | {"model": name and content_hash(model_file(name))})
        log.info("Saved: %s", file)
    return result


def _usual_limit(encoder: Encoder) -> int:
    if encoder.device.type == "cuda":
        return GPU_IMAGES
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        encoder(torch.zeros(1, 3, encoder.size, encoder.size, device=encoder.device))
    return int(np.clip(CPU_FLOPS / max(counter.get_total_flops(), 1), 4, 100))


def _sample(length: int, objects: set[int], random: np.random.Generator) -> dict[int, str]:
    """The positions of the words to test, and their kinds."""
    kinds = {"object": sorted(objects), "other": sorted(set(range(length)) - objects)}
    return {
        int(position): kind
        for kind, positions in kinds.items()
        for position in random.permutation(positions)[: WORDS_PER_IMAGE[kind]]
    }


@torch.no_grad()
def _test(
    probe: Probe,
    photo: Photo,
    other: Photo,
    words: list[int],
    random: np.random.Generator,
    agreement: bool,
) -> Measures:
    """Every test, on the `words` of one caption."""
    encoder = probe.model.encoder
    image, other_image = (probe.model.image_tensor(p.path) for p in (photo, other))
    features = encoder(torch.cat([image, other_image]))
    both = probe.on_features(features)
    own = Words(*(x[:1] for x in both))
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
    if agreement:
        integrated = held.integrated_gradients(image, words, STEPS)
        attributions["occlusion"] = free.occlusion(image, boxes)[words]
        attributions["integrated-gradients"] = boxes.sums(integrated)
    return {
        **_curves(free, image, words, scores),
        **_outside_the_box(probe.holding(own.weights), image, words, boxes, jittered.argmax(1)),
        **_other_maps(probe, features[:1], both.weights, words, random),
        **_sources(free, features, words),
        **{("agreement", name): _spearman(alpha, x) for name, x in attributions.items()},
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
    """How far a word moves, up or down, when all but its `top` cell's box is grey."""
    outside = ~boxes.inside(top)
    log_probs = probe.greyed(image, [torch.cat([torch.zeros_like(outside[:1]), outside])])[:, words]
    shares = image.new_tensor(areas(probe.model.encoder.boxes)).flatten()
    return {
        ("box", "outside"): (log_probs[0] - log_probs[1:].diagonal()).abs(),
        ("box", "area"): shares[top],
    }


def _other_maps(
    probe: Probe, features: Tensor, weights: Tensor, words: list[int], random: np.random.Generator
) -> Measures:
    """One word's map is replaced at a time. `weights` (2, T, L) are this image's and another's."""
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
    """The first state, the cells or both come from the second of `features`.

    The word's probability is then split among them by their Shapley values.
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
    """Row by row. A constant row agrees with nothing, and scores 0."""
    ranks = (torch.from_numpy(rankdata(x.cpu().numpy(), axis=1)) for x in (first, second))
    ours, theirs = (x - x.mean(1, keepdim=True) for x in ranks)
    return torch.cosine_similarity(ours, theirs)


def _summary(
    found: Sequence[tuple[list[str], Mapping[tuple[str, str], np.ndarray]]],
) -> dict[str, Any]:
    """From each image's kinds of word and their measures."""
    rows: dict[tuple[str, str, str], list[tuple[np.ndarray, int]]] = defaultdict(list)
    for image, (kinds, measures) in enumerate(found):
        for (test, variant), values in measures.items():
            for kind, value in zip(kinds, values, strict=True):
                rows[kind, test, variant].append((value, image))
    counts = Counter(kind for kinds, _ in found for kind in kinds)
    by_kind: dict[str, Any] = {k: {"words": counts[k]} for k in WORDS_PER_IMAGE if counts[k]}
    for (kind, test, variant), own in rows.items():
        values, images = map(np.array, zip(*own, strict=True))
        by_kind[kind].setdefault(test, {})[variant] = over_images(values, images)
    objects = by_kind.get("object")
    return {
        "words": counts.total(),
        "deletion": {o: objects["deletion"][o]["mean"] if objects else None for o in ORDERS},
        "shares": [0, *SHARES, 1],
        "kinds": by_kind,
        "conclusions": conclusions(by_kind),
    }


ROUNDING = 0.005  # nats; a smaller change is none
FEW_WORDS = 30


def conclusions(by_kind: Mapping[str, Any]) -> list[str]:
    """What the maps may be taken to mean, in plain sentences."""
    kind, tests = next(iter(by_kind.items()))
    a_word = "an object word" if kind == "object" else "a word"

    def sign(test: str, variant: str) -> int:
        mean, margin = tests[test][variant].values()
        return int(np.sign(mean)) if margin is not None and abs(mean) > max(margin, ROUNDING) else 0

    lost = {order: f"{tests['deletion'][order]['mean']:.2f}" for order in ORDERS}
    shuffled = tests["replaced_map"]["shuffled"]["mean"]
    better = sign("attention_over", "random") > 0
    said = [
        ("The maps show pixels that matter" if better else "The maps did not clearly beat chance")
        + f": greying the tenth that they rank first costs {a_word} {lost['attention']} nats, "
        f"and a random tenth {lost['random']}.",
        {
            1: "They find those pixels better than the gradient does",
            0: "There is no telling them from the gradient",
            -1: "The gradient finds such pixels better",
        }[sign("attention_over", "gradient")]
        + f" ({lost['gradient']} nats).",
        f"The decoder obeys its map: a shuffled one costs {shuffled:.2f} nats."
        if sign("replaced_map", "shuffled") > 0
        else "A shuffled map did no clear harm, so the decoder may not use its map at all.",
    ]
    sources = {name: value["mean"] for name, value in tests["sources"].items()}
    shares = {name: value / max(sum(sources.values()), 1e-9) for name, value in sources.items()}
    said.append(
        f"Of {a_word}'s probability, {shares['cells']:.0%} comes from the cells, "
        f"{shares['first_state']:.0%} from the first state, and {shares['sentence']:.0%} from the "
        "sentence so far. A map speaks for the cells alone."
    )
    outside, area = (tests["box"][name]["mean"] for name in ("outside", "area"))
    if outside > ROUNDING:
        said.append(
            "Do not read a map as all that the word saw: with the map held, greying everything "
            f"outside the top cell's box moves {a_word} by {outside:.2f} nats."
        )
    else:
        said.append(
            f"With the map held, nothing outside the top cell's box ({area:.0%} of the picture) "
            f"moved {a_word}. The choice of that cell has still seen the whole picture."
        )
    if kind != "object":
        said.append("No caption named one of the known objects, so this is of the other words.")
    if tests["words"] < FEW_WORDS:
        said.append(f"This rests on only {tests['words']} of the words. Raise --limit.")
    return said

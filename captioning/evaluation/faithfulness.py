"""Tests whether a word depends on the place that its attention map shows.

The model captions each photograph. That caption is then teacher-forced again after a change to the
pixels, the map or the cells. interventions.py makes the changes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from captioning.config.settings import PrecisionName, Source, whole_number
from captioning.encoders.encoder import Encoder
from captioning.evaluation.interventions import ORDERS, SHARES, Measures, in_the_decoder, on_pixels
from captioning.evaluation.object_words import SYNONYMS, ObjectWords
from captioning.evaluation.splits import Evaluation, open_model, open_split
from captioning.evaluation.statistics import over_images
from captioning.inference.attribution import Probe
from captioning.inference.captioner import Captioner
from captioning.model.attention.readouts import find_readout
from captioning.runs.formats import write_record
from captioning.runs.models import model_file
from captioning.system import devices, outputs
from captioning.system.console import log, progress, reporting
from captioning.system.errors import CaptioningError
from captioning.system.files import content_hash

WORDS_PER_IMAGE = {"object": 2, "other": 1}  # the most words of each kind that are tested
# Occlusion costs about as much as all of an image's other tests, and integrated gradients ten times
# as much. So only every so many images have them.
OCCLUSION_EVERY, INTEGRATED_EVERY = 8, 32
GPU_IMAGES = 300
CPU_FLOPS = 3e11  # the budget for encoding a CPU's sample once; its tests then take minutes
ROUNDING = 0.005  # a change of fewer nats than this counts as none
FEW_WORDS = 30
Kinds = dict[int, str]  # "object" or "other", by a tested word's position


@reporting()
def faithfulness(
    model: Captioner | str | Path,
    split: Literal["val", "test", "all"] = "test",
    *,
    data: str | Path | None = None,
    limit: int | None = None,
    integrated_every: int = INTEGRATED_EVERY,
    beam: int | None = None,
    readout: str | None = None,
    device: str = "auto",
    encoder_weights: str | Path | None = None,
    precision: PrecisionName | None = None,
    trust: bool = False,
    out: str | Path | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Test the attention maps of a model on `limit` images of a split.

    Integrated gradients are computed for one image in `integrated_every`, or with 0 for none.
    `model` and the other arguments are as for `evaluate`. The result is also saved in the folder
    `out`, by default where `evaluate` writes. For a loaded model it is saved only if `out` is
    given.
    """
    Source.reading("faithfulness", **reading)
    limit = None if limit is None else whole_number("limit", limit)
    integrated_every = whole_number("integrated_every", integrated_every, low=0)
    model, name = open_model(model, device, encoder_weights, precision, trust)
    limit = limit or _default_limit(model.encoder)
    test = open_split(model, name, split, data, beam, readout, precision, out, limit + 1, **reading)
    if out:
        outputs.refuse_foreign(test.file("faithfulness.json"))
    photos = test.photos
    if len(photos) < 2:
        raise CaptioningError(
            f"{test.dataset.origin} has one {split} image, and the tests swap in a second. "
            "Try --split all."
        )
    test.photos, found = photos[:limit], []
    log.info("Testing the maps of %d images; --limit sets their number.", len(test.photos))
    seeded = devices.seeded(model.settings.seed, model.encoder.device)
    with devices.in_eval_mode(model.decoder), seeded:
        for n, (probe, kinds, random) in enumerate(_sampled_words(test)):
            pair = photos[n], photos[(n + 1) % len(photos)]
            images = torch.cat([model.image_tensor(photo.path) for photo in pair])
            features, words = model.encoder(images), list(kinds)
            slow = [every > 0 and n % every == 0 for every in (OCCLUSION_EVERY, integrated_every)]
            measures = on_pixels(probe, images[:1], features[:1], words, random, *slow)
            found.append((kinds, measures | in_the_decoder(probe, features, words, random)))
    by_kind = _by_kind_of_word(found)
    objects = by_kind.get("object")
    result = {
        "split": split,
        "images": len(found),
        "beam": test.beam,
        "readout": test.readout,
        "words": sum(tests["words"] for tests in by_kind.values()),
        "deletion": {o: objects["deletion"][o]["mean"] if objects else None for o in ORDERS},
        "shares": [0, *SHARES, 1],
        "kinds": by_kind,
        "conclusions": conclusions(by_kind),
    }
    if test.stem:
        file = test.file("faithfulness.json")
        write_record(file, result | {"model": name and content_hash(model_file(name))})
        log.info("Saved: %s", file)
    return result


def _default_limit(encoder: Encoder) -> int:
    """How many images can be tested in a few minutes, judged by the encoder's cost."""
    if encoder.device.type == "cuda":
        return GPU_IMAGES
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        encoder(torch.zeros(1, 3, encoder.size, encoder.size, device=encoder.device))
    return int(np.clip(CPU_FLOPS / max(counter.get_total_flops(), 1), 4, 100))


def _sampled_words(test: Evaluation) -> Iterator[tuple[Probe, Kinds, np.random.Generator]]:
    """For each image: a probe of its caption, the kind of each word to test, and a generator."""
    test.cache.fill({photo.key: photo.path for photo in test.photos})
    names = test.boxes.names if test.boxes.categories else ObjectWords(SYNONYMS)
    for n, caption in enumerate(progress(test.captions, "Testing", "image")):
        random = np.random.default_rng(n)
        objects = {mention.position for mention in names.find(caption.words)}
        places = {"object": objects, "other": set(range(len(caption.words))) - objects}
        kinds = {
            int(position): kind
            for kind, most in WORDS_PER_IMAGE.items()
            for position in random.permutation(sorted(places[kind]))[:most]
        }
        tokens = test.model.vocabulary.ids(caption.words[: max(kinds) + 1])
        probe = Probe(test.model.encoder, test.model.decoder, tokens, find_readout(test.readout))
        yield probe, kinds, random


def _by_kind_of_word(found: Sequence[tuple[Kinds, Measures]]) -> dict[str, Any]:
    """Each test's mean and 95% interval, for object words and for other words."""
    rows: dict[tuple[str, str, str], list[tuple[np.ndarray, int]]] = defaultdict(list)
    for image, (kinds, measures) in enumerate(found):
        for (test, variant), values in measures.items():
            for kind, value in zip(kinds.values(), values.cpu().numpy(), strict=True):
                rows[kind, test, variant].append((value, image))
    counts = Counter(kind for kinds, _ in found for kind in kinds.values())
    by_kind: dict[str, Any] = {k: {"words": counts[k]} for k in WORDS_PER_IMAGE if counts[k]}
    for (kind, test, variant), own in rows.items():
        by_word, images = map(np.array, zip(*own, strict=True))
        by_kind[kind].setdefault(test, {})[variant] = over_images(by_word, images)
    return by_kind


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
            0: "They are not clearly better or worse than the gradient",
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
        "sentence so far. A map describes only the part from the cells."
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
        said.append(
            "No caption named one of the known objects, so these results are for other words."
        )
    if tests["words"] < FEW_WORDS:
        said.append(f"This rests on only {tests['words']} of the words. Raise --limit.")
    return said

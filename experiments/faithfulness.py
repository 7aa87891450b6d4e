"""Tests several models' maps on one data set, for the tables in docs/faithfulness.md.

    python -m experiments.faithfulness path/to/coco-wide soft=runs/coco-wide-soft --limit 40

Each part is saved in the results file as it is measured, under the model's name.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import tyro

import captioning
from captioning.cli import guarded
from captioning.comparison.findings import interval
from captioning.evaluation.faithfulness import by_kind_of_word, sampled_words
from captioning.evaluation.interventions import in_the_decoder
from captioning.evaluation.splits import open_split
from captioning.system import files
from captioning.viz.tables import Table
from experiments import steering

RESULTS = Path(__file__).parent / "results" / "faithfulness.json"
Part = Literal["scores", "decoder", "faithfulness", "steering"]
MODELS = {
    "soft": "ConvNeXt, soft",
    "hard": "ConvNeXt, hard",
    "faithful": "ConvNeXt, faithful",
    "best-soft": "SigLIP, soft",
    "best-hard": "SigLIP, hard",
    "demo-soft": "demo-soft",
    "demo-hard": "demo-hard",
}


def decoder_tests(model: captioning.Captioner, data: str, split: str = "test") -> dict[str, Any]:
    """The tests that change no pixel. They read cached features, so they take the whole split."""
    opened = open_split(model, None, split, data)
    found = []
    keys = [photo.key for photo in opened.photos]
    samples = sampled_words(opened)
    for n, (probe, kinds, random) in enumerate(samples):
        pair = torch.from_numpy(opened.cache.read([keys[n], keys[n - 1]])).to(model.encoder.device)
        features = pair.float().view(2, *model.encoder.shape)
        found.append((kinds, in_the_decoder(probe, features, list(kinds), random)))
    return {"images": len(keys), "kinds": by_kind_of_word(found)}


def _intervals(
    tests: Mapping[str, Any], columns: Mapping[str, str], digits: int = 2
) -> dict[str, str]:
    """`columns` go from a title to a test and its variant, such as deletion.random."""
    found = (tests[test][variant] for test, variant in (x.split(".") for x in columns.values()))
    return {title: interval(x, digits=digits) for title, x in zip(columns, found, strict=True)}


def _maps(model: Mapping[str, Any]) -> dict[str, str]:
    scores, tests = model["scores"], model["decoder"]["kinds"]["object"]
    columns = {
        "uniform map": "replaced_map.uniform",
        "shuffled map": "replaced_map.shuffled",
        "another's map": "replaced_map.other_image",
        "another's first state": "swapped.first_state",
        "another's cells": "swapped.cells",
    }
    sources = [tests["sources"][name]["mean"] for name in ("cells", "first_state", "sentence")]
    shares = ", ".join(f"{100 * part / sum(sources):z.0f}" for part in sources)
    return {
        "CIDEr": f"{scores['cider']:.1f}",
        **_intervals(tests, columns),
        "from cells, first state, sentence, %": shares,
    }


def _pixels(model: Mapping[str, Any]) -> dict[str, str]:
    tests = model["faithfulness"]["kinds"]["object"]
    columns = {
        "deletion by attention": "deletion.attention",
        "by gradient": "deletion.gradient",
        "at random": "deletion.random",
        "attention − random": "attention_over.random",
        "insertion by attention": "insertion.attention",
        "insertion at random": "insertion.random",
    }
    return {
        "CIDEr": f"{model['scores']['cider']:.1f}",
        "words, images": f"{tests['words']}, {model['faithfulness']['images']}",
        **_intervals(tests, columns),
    }


def _boxes(model: Mapping[str, Any]) -> dict[str, str]:
    scores, tests = model["scores"], model["faithfulness"]["kinds"]["object"]
    columns = {
        "outside the box": "box.outside",
        "agreement with gradient": "agreement.gradient",
        "with occlusion": "agreement.occlusion",
        "with integrated gradients": "agreement.integrated-gradients",
    }
    return {
        "CIDEr": f"{scores['cider']:.1f}",
        "mass on the object": f"{scores['grounding']['references']['mass']:.2f}",
        "box, % of the picture": f"{100 * tests['box']['area']['mean']:.0f}",
        **_intervals(tests, columns),
    }


def _steered(model: Mapping[str, Any]) -> dict[str, str]:
    columns = {
        "named first, %": "region.first",
        "first, unsteered": "not steered.first",
        "named at all": "region.at_all",
        "at all, unsteered": "not steered.at_all",
    }
    found = model["steering"]
    return {"pictures": str(found["images"]), **_intervals(found, columns, 0)}


def tables(results: Mapping[str, Any]) -> dict[str, Table]:
    made = {}
    layouts = {"maps": _maps, "pixels": _pixels, "boxes": _boxes, "steered": _steered}
    for name, row in layouts.items():
        rows = [{"model": title} | row(results[model]) for model, title in MODELS.items()]
        made[f"faithfulness-{name}"] = Table(list(rows[0]), [list(x.values()) for x in rows])
    return made


def main(
    data: str,
    models: list[str],
    /,
    limit: int = 40,
    steered: int = 200,
    parts: tuple[Part, ...] = get_args(Part),
) -> None:
    """Each of `models` is NAME=MODEL. `limit` images get every test, and `steered` are steered."""
    measures: Mapping[Part, Callable[..., Any]] = {
        "scores": captioning.evaluate,
        "decoder": lambda model, data: decoder_tests(captioning.load(model), data),
        "faithfulness": partial(captioning.faithfulness, limit=limit),
        "steering": partial(steering.measure, split="test", limit=steered),
    }
    for name, _, model in (given.partition("=") for given in models):
        for part in parts:
            found = measures[part](model, data=data)
            results = files.read_json(RESULTS)
            results.setdefault(name, {})[part] = found
            files.write_json(RESULTS, results, indent=None)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

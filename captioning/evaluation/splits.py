"""Evaluating a trained model on a split: scores, grounding, and the files that keep them."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from captioning.config.settings import PrecisionName, Source
from captioning.data import tokenizers
from captioning.data.dataset import Dataset, shuffled
from captioning.data.screening import Photo, usable_photos
from captioning.data.sources import load_dataset, report_reading
from captioning.encoders.cache import FeatureCache
from captioning.evaluation import metrics
from captioning.evaluation.decoding import attend_to_references, decode, losses_under_uniform
from captioning.evaluation.grounding import (
    Attended,
    Boxes,
    grounding,
    hallucination,
    movement,
    swap_test,
)
from captioning.evaluation.phrases import Annotated, phrase_grounding, read_phrases
from captioning.evaluation.scoring import all_scores, prepare_references, save_per_image
from captioning.evaluation.words import save_arrays, save_word_table
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner, load
from captioning.runs.folder import Run
from captioning.runs.formats import write_record
from captioning.runs.models import is_elided, is_path, model_file
from captioning.runs.naming import data_name, safe, source_name
from captioning.system import distributed, files
from captioning.system.console import log, reporting
from captioning.system.errors import CaptioningError

MAX_OBJECTS = 3  # data with at most this many to a picture, like scenes, is broken down by them


class Assessment(NamedTuple):
    scores: dict[str, Any]
    captions: list[Caption]


class OpenSplit(NamedTuple):
    dataset: Dataset
    photos: list[Photo]
    cache: FeatureCache
    stem: Path  # with which the names of the results' files start


@reporting()
def evaluate(
    model: str | Path,
    split: Literal["val", "test", "all"] = "test",
    *,
    data: str | Path | None = None,
    beam: int | None = None,
    readout: str | None = None,
    device: str = "auto",
    encoder_weights: str | Path | None = None,
    precision: PrecisionName | None = None,
    trust: bool = False,
    out: str | Path | None = None,
    arrays: str | Path | None = None,
    per_image: str | Path | None = None,
    phrases: str | Path | None = None,
    meteor: bool = True,
    **reading: Any,
) -> dict[str, Any]:
    """Score a run or model file on its own data, or on other `data`.

    Predictions and a table by word go to the folder `out`: by default eval/ beside the model, or
    under runs/ for a model that is given by name. `arrays` is an .npz file for all words and maps,
    `per_image` a .csv file for each image's scores, and `phrases` a folder in Flickr30k Entities'
    format. `reading` takes the settings of `Config` that say how data is read, such as `images`.
    """
    captioner = load(
        model, device=device, encoder_weights=encoder_weights, precision=precision, trust=trust
    )
    beam, readout = captioner.decoding(beam, readout)
    files.require_suffix("--arrays", arrays, ".npz")
    files.require_suffix("--per-image", per_image, ".csv")
    with distributed.process_group(captioner.encoder.device):
        dataset, photos, cache, stem = open_split(
            "evaluate", captioner, model, split, data, beam, readout, precision, out, reading
        )
        stem = _beside_the_record(stem)
        outputs = [arrays, per_image, *stem.parent.glob(f"{glob.escape(stem.name)}-*")]
        files.protect_inputs(outputs, dataset.files)
        annotated = read_phrases(Path(phrases), photos, captioner.vocabulary) if phrases else ()
        cache.fill({photo.key: photo.path for photo in photos})
        scores, captions = assess(
            captioner,
            dataset,
            photos,
            cache,
            stem,
            split,
            beam,
            readout,
            annotated,
            by_word=True,
            model_hash=files.content_hash(model_file(model)),
            per_image=per_image,
            meteor=meteor,
        )
        if arrays and distributed.is_main():
            save_arrays(Path(arrays), photos, captions)
            log.info("Arrays: %s", arrays)
        return scores


def open_split(
    caller: str,
    captioner: Captioner,
    model: str | Path | None,
    split: str,
    data: str | Path | None,
    beam: int,
    readout: str,
    precision: PrecisionName | None,
    out: str | Path | None,
    reading: Mapping[str, Any],
    limit: int | None = None,
) -> OpenSplit:
    """From the arguments of `evaluate`. `model` is what `captioner` was loaded from, if known.

    With a `limit`, the images are a fixed random sample. Nothing is encoded yet.
    """
    if split not in ("train", "val", "test", "all"):
        raise CaptioningError(f"--split cannot be {split!r}. Choose from: val, test, all.")
    on_disk = model and is_path(model)
    home = Run(model_file(model).parent if model and on_disk else Path("runs", safe(str(model))))
    in_a_run = model and Path(model).is_dir() and home.config_file.exists()
    own = home.settings() if in_a_run else captioner.settings
    Source.reading(caller, **reading)
    if not data and any(map(is_elided, (own.data, *own.more_data))):
        raise CaptioningError(
            f"{model or 'The model'} does not say where its data is. Give --data."
        )
    given = {name: value for name, value in reading.items() if value}
    source = replace(Source(data=str(data), cache=own.cache) if data else own, **given)

    other_images = data or given.keys() & {"more_data", "val_images", "test_images"}
    words = [source_name(source)] if other_images else []
    if source.images and "images" in given:
        words.append(data_name(source.images))
    words.append(split)
    if beam != own.beam:
        words.append(f"beam{beam}")
    if readout != own.readout:
        words.append(safe(readout))
    if precision and captioner.encoder.precision != own.precision:
        words.append(captioner.encoder.precision)
    if out and Path(out).is_file():
        raise CaptioningError(f"--out {out} is a file, and was not overwritten. Name a folder.")
    stem = Path(out or home.evaluations) / "-".join(words)

    dataset = load_dataset(source)
    report_reading(Source(data=source.data, **given), dataset)
    tokenizers.announce(dataset.captions(), captioner.settings.tokenizer)
    if limit:
        dataset = replace(dataset, examples=shuffled(dataset.split(split), "subset")[:limit])
    cache = FeatureCache(files.cache_folder(source.cache), captioner.encoder)
    if not (photos := usable_photos(dataset, [split], source)):
        raise CaptioningError(f"{dataset.origin} has no {split} images. Try --split all.")
    if split != "train" and not source.keep_copies:
        photos = without_learnt(captioner, photos)
    return OpenSplit(dataset, photos, cache, stem)


def without_learnt(model: Captioner, photos: Sequence[Photo]) -> list[Photo]:
    """The photographs, with those that `model` was trained on marked to be left out of scores."""
    if count := sum(learnt := model.has_learnt(photos)):
        log.warning(
            "%d of these %d images are training images of the model, or copies of them, and are "
            "left out of the scores. --keep-copies scores them too.",
            *(count, len(photos)),
        )
    return [photo._replace(learnt=known) for photo, known in zip(photos, learnt, strict=True)]


def _beside_the_record(stem: Path) -> Path:
    """A finished run's own test files are what reports read, and are never written over."""
    run = Run(stem.parent.resolve().parent)
    if run.finished and stem.resolve() == run.evaluations / "test":
        return stem.with_name("test-again")
    return stem


def assess(
    model: Captioner,
    dataset: Dataset,
    photos: Sequence[Photo],
    cache: FeatureCache,
    stem: Path,
    split: str,
    beam: int,
    readout: str,
    annotated: Sequence[Annotated] = (),
    by_word: bool = False,
    model_hash: str | None = None,
    per_image: str | Path | None = None,
    meteor: bool = True,
) -> Assessment:
    """Decode, save the predictions as `stem`-predictions.json, and only then score them.

    `model_hash`, of the model's file, is saved with the scores so that a report can reuse them.
    """
    captions = decode(model, photos, cache, beam, readout)
    known = [(p, c) for p, c in zip(photos, captions, strict=True) if p.references]
    led: list[Attended] = []
    if dataset.instances and known:
        led = attend_to_references(model, [photo for photo, _ in known], cache, readout)
    losses = losses_under_uniform(model, photos, captions, cache) if by_word else []
    on_phrases = phrase_grounding(model, annotated, cache, readout) if annotated else None
    scores: dict[str, Any] = {
        "split": split,
        "images": len(known or photos),
        "beam": beam,
        "readout": readout,
        "learnt_left_out": sum(photo.learnt for photo in photos),
    }
    if distributed.is_main():
        predictions = [
            {"image_id": p.example.id, "caption": c.text}
            for p, c in zip(photos, captions, strict=True)
        ]
        files.write_json(file := stem.with_name(f"{stem.name}-predictions.json"), predictions)
        log.info("Predictions: %s", file)
        if bare := sum(not photo.example.captions for photo in photos):
            log.warning(
                "%d of %d images have no references, so they are not scored.", bare, len(photos)
            )
        boxes = _boxes(dataset, photos)
        if known:
            scores |= _score(boxes, known, led, stem, per_image, meteor)
        if on_phrases:
            scores["phrase_grounding"] = on_phrases
        if by_word:
            table = stem.with_name(f"{stem.name}-words.csv")
            save_word_table(table, photos, captions, losses, boxes)
            log.info("Table by word: %s", table)
        scores |= movement([caption.attention for caption in captions])
        scores["distinct"] = 100 * len({caption.text for caption in captions}) / len(captions)
        write_record(stem.with_name(f"{stem.name}-scores.json"), scores | {"model": model_hash})
    return Assessment(distributed.from_main(scores), captions)


def _boxes(dataset: Dataset, photos: Sequence[Photo]) -> Boxes | None:
    try:
        return Boxes(dataset.instances, [photo.example.id for photo in photos])
    except CaptioningError as error:
        log.warning("Grounding is left out: %s", error)
        return None


def _score(
    boxes: Boxes | None,
    known: Sequence[tuple[Photo, Caption]],
    led: list[Attended],
    stem: Path,
    per_image: str | Path | None,
    meteor: bool,
) -> dict[str, Any]:
    texts = [photo.example.captions for photo, _ in known]
    references = prepare_references(texts, known[0][1].tokenizer)
    corpus, tallies = all_scores([caption.scored_words for _, caption in known], references, meteor)
    if per_image:
        results = [(photo.example.id, caption.text) for photo, caption in known]
        save_per_image(per_image, results, tallies)
    details = [
        {
            "image_id": photo.example.id,
            "name": Path(photo.example.name).name,
            "path": str(photo.path),
            "references": photo.example.captions,
            "words": caption.words,
            "tally": tally.tolist(),
            "attention": [
                (255 * m / (m.max() or 1)).round().astype(int).tolist() for m in caption.attention
            ],
            "picture_share": None
            if caption.picture_share is None
            else caption.picture_share.tolist(),
        }
        for (photo, caption), tally in zip(known, tallies, strict=True)
    ]
    write_record(stem.with_name(f"{stem.name}-details.json"), {"images": details}, indent=None)
    if not boxes:
        return corpus
    written = [Attended(p.example.id, c.words, c.distribution, c.boxes) for p, c in known]
    return corpus | _against_boxes(boxes, written, led, references, tallies)


def _against_boxes(
    boxes: Boxes,
    written: list[Attended],
    led: list[Attended],
    references: metrics.References,
    tallies: np.ndarray,
) -> dict[str, Any]:
    def measure(rows: list[int]) -> dict[str, Any]:
        images = [written[row].image for row in rows]
        words = [written[row].words for row in rows]
        chosen = set(images)
        kinds = {
            "generated": [written[row] for row in rows],
            "references": [caption for caption in led if caption.image in chosen],
        }
        return hallucination(boxes, images, words, [references.words[row] for row in rows]) | {
            "grounding": {k: grounding(boxes, c) | swap_test(boxes, c) for k, c in kinds.items()}
        }

    counts = {
        row: boxes.count(c.image) for row, c in enumerate(written) if c.image in boxes.objects
    }
    if not counts:
        return {}
    result = measure(list(counts))
    if max(counts.values()) > MAX_OBJECTS:
        del result["objects_right"]  # nobody names every object in a photograph
        return result
    groups = {n: [row for row in counts if counts[row] == n] for n in sorted(set(counts.values()))}
    result["by_objects"] = {
        str(n): {"images": len(rows), **metrics.summarise(tallies[rows]), **measure(rows)}
        for n, rows in groups.items()
    }
    return result

"""Evaluating a trained model on a split: scores, grounding, and the files that keep them."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from captioning.config.settings import PrecisionName, Source
from captioning.data import tokenizers
from captioning.data.dataset import Dataset, shuffled
from captioning.data.screening import Photo, readable_photos, usable_photos
from captioning.data.sources import is_named, load_dataset, report_reading
from captioning.encoders.cache import FeatureCache
from captioning.evaluation.decoding import attend_to_references, decode, losses_under_uniform
from captioning.evaluation.grounding import Attended, Boxes, against_boxes, movement
from captioning.evaluation.phrases import phrase_grounding, read_phrases
from captioning.evaluation.scoring import all_scores, prepare_references, save_per_image
from captioning.evaluation.words import save_arrays, save_word_table
from captioning.inference.caption import Caption
from captioning.inference.captioner import Captioner, load
from captioning.model.attention.readouts import find_readout
from captioning.runs.folder import Run
from captioning.runs.formats import write_record
from captioning.runs.models import is_elided, is_path, model_file
from captioning.runs.naming import data_name, safe, source_name
from captioning.system import devices, distributed, files, outputs
from captioning.system.console import log, reporting
from captioning.system.errors import CaptioningError

RESULT_FILES = ("predictions.json", "scores.json", "details.json", "words.csv")


@dataclass
class Evaluation:
    """A model on one split. Under torchrun, all ranks must make the same calls in order."""

    model: Captioner
    dataset: Dataset
    photos: Sequence[Photo]
    cache: FeatureCache
    stem: Path | None  # the start of the result files' names; None writes no files
    split: str
    beam: int
    readout: str

    def file(self, ending: str) -> Path:
        """The path of one result file, such as "scores.json"."""
        assert self.stem
        return self.stem.with_name(f"{self.stem.name}-{ending}")

    @cached_property
    def captions(self) -> list[Caption]:
        brief = not find_readout(self.readout).mixes_words  # the marginal's map is the posterior
        return decode(self.model, self.photos, self.cache, self.beam, self.readout, brief)

    @cached_property
    def boxes(self) -> Boxes:
        try:
            return Boxes(self.dataset.instances, [photo.example.id for photo in self.photos])
        except CaptioningError as error:
            log.warning("Grounding is left out: %s", error)
            return Boxes([], [])

    def scores(self, meteor: bool = True, per_image: str | Path | None = None) -> dict[str, Any]:
        """Decodes, saves the predictions, and only then scores them."""
        pairs = list(zip(self.photos, self.captions, strict=True))
        known = [(photo, caption) for photo, caption in pairs if photo.references]
        boxed = [photo for photo, _ in known if self.dataset.instances]
        led = attend_to_references(self.model, boxed, self.cache, self.readout)
        scores: dict[str, Any] = {
            "split": self.split,
            "images": len(known or pairs),
            "beam": self.beam,
            "readout": self.readout,
            "learnt_left_out": sum(photo.learnt for photo in self.photos),
            "cut_off": sum(caption.cut for caption in self.captions),
            "distinct": 100 * len({caption.text for caption in self.captions}) / len(pairs),
            **movement([caption.attention for caption in self.captions]),
        }
        if distributed.is_main():
            if self.stem:
                predictions = [
                    {"image_id": photo.example.id, "caption": caption.text}
                    | ({"cut": True} if caption.cut else {})
                    for photo, caption in pairs
                ]
                files.write_json(self.file("predictions.json"), predictions)
                log.info("Predictions: %s", self.file("predictions.json"))
            bare = sum(not photo.example.captions for photo in self.photos)
            if bare:
                log.warning(
                    "%d of %d images have no references, so they are not scored.", bare, len(pairs)
                )
            if known:
                scores |= self._against_references(known, led, meteor, per_image)
            if self.stem:
                write_record(self.file("scores.json"), scores)
        return distributed.from_main(scores)

    def _against_references(
        self,
        known: Sequence[tuple[Photo, Caption]],
        led: Sequence[Attended],
        meteor: bool,
        per_image: str | Path | None,
    ) -> dict[str, Any]:
        """The scores that need references. `led` is the attention on the teacher-forced ones."""
        texts = [photo.example.captions for photo, _ in known]
        references = prepare_references(texts, self.model.settings.tokenizer)
        corpus, tallies = all_scores([c.scored_words for _, c in known], references, meteor)
        if per_image:
            results = [(photo.example.id, caption.text) for photo, caption in known]
            save_per_image(per_image, results, tallies, [caption.cut for _, caption in known])
        if self.stem:
            details = [_details(*pair, tally) for pair, tally in zip(known, tallies, strict=True)]
            write_record(self.file("details.json"), {"images": details}, indent=None)
        written = [Attended(p.example.id, c.words, c.distribution, c.boxes) for p, c in known]
        return corpus | against_boxes(self.boxes, written, led, references.words, tallies)


def _details(photo: Photo, caption: Caption, tally: np.ndarray) -> dict[str, Any]:
    """What a report needs of one image. Each map is stored with a peak of 255."""

    def stored(maps: np.ndarray) -> list[Any]:
        return [(255 * m / (m.max() or 1)).round().astype(int).tolist() for m in maps]

    return {
        "image_id": photo.example.id,
        "name": Path(photo.example.name).name,
        "path": str(photo.path),
        "references": photo.example.captions,
        "words": caption.words,
        "cut": caption.cut,
        "tally": tally.tolist(),
        "attention": stored(caption.attention),
        "picture_share": None if caption.picture_share is None else caption.picture_share.tolist(),
        **({} if caption.posterior is None else {"posterior": stored(caption.posterior)}),
    }


@reporting()
def evaluate(
    model: Captioner | str | Path,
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
    """Score a model on a split of its own data, or of other `data`.

    `model` is a loaded `Captioner`, or anything that `captioning.load` opens. Predictions, scores
    and a table with a row per word go to the folder `out`. By default that is eval/ beside the
    model's file, or a folder under runs/ for a demo or Hub model. For a loaded model, no files
    are written unless you name them.

    `arrays` is an .npz file for all words and maps, `per_image` a .csv file for each image's
    scores, and `phrases` a folder in Flickr30k Entities' format. `meteor=False` leaves out that
    slow score. `reading` takes the settings of `Config` that say how data is read, such as
    `images`.
    """
    Source.reading("evaluate", **reading)
    files.require_suffix("--arrays", arrays, ".npz")
    files.require_suffix("--per-image", per_image, ".csv")
    captioner, name = open_model(model, device, encoder_weights, precision, trust)
    with distributed.process_group(captioner.encoder.device):
        test = open_split(captioner, name, split, data, beam, readout, precision, out, **reading)
        earlier: list[Path] = []
        if test.stem:
            run = Run(test.stem.parent.resolve().parent)
            if run.finished and test.stem.resolve() == run.evaluations / "test":
                test.stem = test.stem.with_name("test-again")  # reports read the run's own files
            earlier += test.stem.parent.glob(f"{glob.escape(test.stem.name)}-*")
        files.protect_inputs([arrays, per_image, *earlier], test.dataset.files)
        outputs.refuse_foreign(arrays, per_image)
        if out:
            outputs.refuse_foreign(*map(test.file, RESULT_FILES))
        photos, cache = test.photos, test.cache
        annotated = read_phrases(Path(phrases), photos, captioner.vocabulary) if phrases else ()
        cache.fill({photo.key: photo.path for photo in photos})

        scores = test.scores(meteor, per_image)
        if annotated:
            scores["phrase_grounding"] = phrase_grounding(captioner, annotated, cache, test.readout)
        if arrays and distributed.is_main():
            save_arrays(Path(arrays), photos, test.captions)
        if test.stem:
            losses = losses_under_uniform(captioner, photos, test.captions, cache)
            if distributed.is_main():
                save_word_table(test.file("words.csv"), photos, test.captions, losses, test.boxes)
                # With the model's hash, a report can tell that these scores are still current.
                model_hash = files.content_hash(model_file(name)) if name else None
                write_record(test.file("scores.json"), scores | {"model": model_hash})
        return scores


def open_model(
    model: Captioner | str | Path,
    device: str,
    encoder_weights: str | Path | None,
    precision: PrecisionName | None,
    trust: bool,
) -> tuple[Captioner, str | Path | None]:
    """Returns the loaded model and the name it was loaded from, or None if it came loaded."""
    if not isinstance(model, Captioner):
        loaded = load(
            model, device=device, encoder_weights=encoder_weights, precision=precision, trust=trust
        )
        return loaded, model
    encoder = model.encoder
    other_device = device != "auto" and devices.choose_device(device).type != encoder.device.type
    if other_device or precision not in (None, "auto", encoder.precision):
        raise CaptioningError(
            f"This model is already loaded, on {encoder.device} in {encoder.precision}. Give "
            "another device or precision to captioning.load instead."
        )
    return model, None


def open_split(
    captioner: Captioner,
    model: str | Path | None,
    split: str,
    data: str | Path | None = None,
    beam: int | None = None,
    readout: str | None = None,
    precision: PrecisionName | None = None,
    out: str | Path | None = None,
    limit: int | None = None,
    **reading: Any,
) -> Evaluation:
    """Reads and screens a split, from the arguments of `evaluate`. Nothing is encoded yet.

    `model` is the name that `captioner` was loaded from, if it has one. With a `limit`, the images
    are a fixed random sample.
    """
    if split not in ("train", "val", "test", "all"):
        raise CaptioningError(f"--split cannot be {split!r}. Choose from: val, test, all.")
    beam, readout = captioner.decoding(beam, readout)
    on_disk = model and is_path(model)
    home = Run(model_file(model).parent if model and on_disk else Path("runs", safe(str(model))))
    in_a_run = model and Path(model).is_dir() and home.config_file.exists()
    own = home.settings() if in_a_run else captioner.settings
    if not data and any(map(is_elided, (own.data, *own.more_data))):
        raise CaptioningError(
            f"{model or 'The model'} does not say where its data is. Give --data."
        )
    # The command passes every flag, so one that is at its default was not given.
    defaults = vars(Source())
    given = {name: value for name, value in reading.items() if value and value != defaults[name]}
    keep_copies = bool(given.get("keep_copies") or (own.keep_copies and not data))
    if not data:  # the splits stay those that the model was trained with
        given.pop("keep_copies", None)
    source = replace(Source(data=str(data), cache=own.cache) if data else own, **given)
    if given.keys() & {"val_images", "test_images"}:  # new sizes override the run's --whole-splits
        source = replace(source, whole_splits="whole_splits" in given)

    other_images = data or given.keys() & {"more_data", "val_images", "test_images", "copy_rule"}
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
    stem = Path(out or home.evaluations) / "-".join(words) if out or model else None

    dataset = whole = load_dataset(source)
    report_reading(Source(data=source.data, **given), dataset)
    tokenizers.announce(dataset.captions(), captioner.settings.tokenizer)
    if limit:
        dataset = replace(dataset, examples=shuffled(dataset.split(split), "subset")[:limit])
    cache = FeatureCache(files.cache_folder(source.cache), captioner.encoder)
    photos = usable_photos(dataset, [split], source)
    if not photos:
        raise CaptioningError(f"{dataset.origin} has no {split} images. Try --split all.")
    if split != "train":
        originals = _training_photos(own, None if data else whole, source)
        photos = without_learnt(captioner, photos, keep_copies, originals)
    return Evaluation(captioner, dataset, photos, cache, stem, split, beam, readout)


def _training_photos(own: Source, dataset: Dataset | None, source: Source) -> Iterator[Photo]:
    """Yields the photographs of a model's training split, as far as they are on this machine.

    `own` are the model's settings, and `dataset` is its data if that has been read already.
    """
    every = own.data, *own.more_data
    if not dataset and all(x == "scenes" or (os.path.exists(x) and not is_named(x)) for x in every):
        with contextlib.suppress(CaptioningError):  # the folder may hold something else by now
            dataset = load_dataset(replace(own, cache=source.cache))
    if dataset:
        yield from readable_photos(dataset.split("train"), source)


def without_learnt(
    model: Captioner,
    photos: Sequence[Photo],
    keep_copies: bool = False,
    originals: Iterable[Photo] = (),
) -> list[Photo]:
    """Returns `photos`, with `learnt` set on those that must be left out of the model's scores.

    The other arguments are those of `Captioner.has_learnt`.
    """
    learnt = model.has_learnt(photos, keep_copies, originals)
    if any(learnt):
        log.warning(
            "%d of these %d images are training images of the model%s, and are left out of the "
            "scores.",
            *(sum(learnt), len(photos), "" if keep_copies else " or duplicates of them"),
        )
    return [photo._replace(learnt=known) for photo, known in zip(photos, learnt, strict=True)]

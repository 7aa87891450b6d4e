"""Scores any model's captions against references, with METEOR if Java is installed."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captioning.config.options import Config
from captioning.config.settings import Source, Tokenizer
from captioning.data import tokenizers
from captioning.data.dataset import Dataset, Example, ImageId, Skip, id_key, split_in
from captioning.data.formats import bare_captions, fields, read_table, records
from captioning.data.images import is_image_name
from captioning.data.locate import loose_name
from captioning.data.screening import listed
from captioning.data.sources import read_annotations, report_reading
from captioning.evaluation.meteor import meteor_score
from captioning.evaluation.metrics import References, Words, scores, summarise
from captioning.system import files, outputs
from captioning.system.console import log, reporting
from captioning.system.errors import CaptioningError
from captioning.viz.tables import csv_line

FORMAT = 'Results are a list of {"image_id": ..., "caption": "..."}, one for each image.'
MOST_IDENTICAL = 0.8  # the share of results that may equal a reference without a warning


class Prediction(NamedTuple):
    """A model's caption for one image."""

    image: str
    alias: str | None  # its image_id, if it also has a file name
    caption: str


def prepare_references(captions: Sequence[Sequence[str]], tokenizer: Tokenizer) -> References:
    """Tokenizes each image's reference captions, ready for scoring."""
    if len(captions) == 1:
        log.warning("CIDEr means nothing on one image: its weights come from the images scored.")
    return References([[tokenizers.tokenize(x, tokenizer) for x in image] for image in captions])


def all_scores(
    captions: Sequence[Words], references: References, meteor: bool
) -> tuple[dict[str, float], np.ndarray]:
    """Returns the scores of the whole set, and each image's tallies (see `References.tally`)."""
    tallies = references.tally(captions)
    found = summarise(tallies)
    if meteor and os.environ.get("CAPTIONING_METEOR") != "0":
        found |= meteor_score(captions, references.words)
    return found, tallies


@reporting()
def score(
    results: str | Path,
    references: str | Path,
    *,
    results_column: str | int | None = None,
    tokenizer: Tokenizer | None = None,
    per_image: str | Path | None = None,
    meteor: bool = True,
    **reading: Any,
) -> dict[str, float]:
    """Score any model's captions. `references` is an annotation file or folder in any format.

    `reading` takes the settings of `Config` that say how it is read, such as `caption_column`.
    `results_column` names the field of `results` that holds the model's captions, and
    `per_image` a .csv file for each image's scores. `meteor=False` leaves out that slow score.
    """
    source = Source.reading("score", data=str(references), **reading)
    tokenizer = Config(tokenizer=tokenizer).tokenizer  # which checks it
    files.require_suffix("--per-image", per_image, ".csv")
    read, dataset = _read_both(Path(results), source, results_column)
    files.protect_inputs([per_image], [results, *dataset.files])
    outputs.refuse_foreign(per_image)
    if dataset.skipped:
        log.warning(
            "%d skipped in %s:\n%s", len(dataset.skipped), references, listed(dataset.skipped, 5)
        )
    matched = zip((x.caption for x in read), _matched(read, dataset, results), strict=True)
    pairs = [(text, example) for text, example in matched if example.captions]
    if not pairs:
        raise CaptioningError(
            f"{references} has no captions for these images. Give references that do."
        )
    count = len(dataset.examples)
    if len(pairs) < count:
        log.info("Scoring %d of the %d images in %s.", len(pairs), count, references)
    texts, known = [text for text, _ in pairs], [example.captions for _, example in pairs]
    if len(texts) > 1 and not "".join(texts).strip():
        raise CaptioningError(
            f"{results}: every caption is empty. Name the field that has them with "
            "--results-column."
        )
    are_references_numbers = 2 * sum(map(records.are_word_numbers, known)) > len(known)
    records.refuse_word_numbers(results, [[text] for text in texts], are_references_numbers)
    sides = texts, [captions[0] for captions in known]
    spaced = tokenizers.suited_to(sides[1]) == "segmented" and tokenizers.has_short_runs(texts)
    tokenizer = tokenizer or ("segmented" if spaced else "characters")
    tokenizers.announce((x for pair in zip(*sides, strict=True) for x in pair), tokenizer)
    words = [tokenizers.tokenize(text, tokenizer) for text in texts]
    prepared = prepare_references(known, tokenizer)
    identical = sum(own in truths for own, truths in zip(words, prepared.words, strict=True))
    if identical > MOST_IDENTICAL * len(words):
        log.warning(
            "%d of the %d results are the same as a reference. If %s holds human captions too, "
            "name the model's with --results-column.",
            *(identical, len(words), results),
        )
    corpus, tallies = all_scores(words, prepared, meteor)
    if per_image:
        save_per_image(per_image, [(example.id, text) for text, example in pairs], tallies)
    return {"images": len(pairs)} | corpus


def save_per_image(
    path: str | Path,
    results: Sequence[tuple[ImageId, str]],
    tallies: np.ndarray,
    cut: Sequence[bool] | None = None,
) -> None:
    """Writes each image's id, caption and scores as CSV.

    `cut` adds a last column, which says whether decoding cut each caption off. The columns of
    CIDEr and ROUGE-L average to the scores of the whole set, but those of BLEU do not.
    """
    columns = {name: [f"{x:.6f}" for x in values] for name, values in scores(tallies).items()}
    if cut is not None:
        columns["cut"] = ["true" if is_cut else "false" for is_cut in cut]
    lines = [csv_line(["image_id", "caption", *columns])]
    for (image, caption), *own in zip(results, *columns.values(), strict=True):
        lines.append(csv_line([str(image), caption, *own]))
    files.write_text(Path(path), "\n".join(lines) + "\n")
    log.info("Scores by image: %s", path)


def _read_both(
    results: Path, source: Source, column: str | int | None
) -> tuple[list[Prediction], Dataset]:
    """Reads the results and their references. Results without image names go line for line."""
    lines = [] if column else bare_captions(results, None)
    truths = bare_captions(Path(source.data), source.encoding) if lines else []
    if truths:
        return _line_for_line(results, lines, Path(source.data), truths)
    dataset = read_annotations(source) if lines else None
    if dataset and dataset.format == "parallel":
        predictions = _in_listed_order(results, lines, dataset)
    else:
        with files.limiting_depth(results):
            predictions = _read_results(results, source, column)
        dataset = dataset or read_annotations(source)
    report_reading(source, dataset)
    return predictions, dataset


def _line_for_line(
    results: Path, lines: list[str], references: Path, truths: list[str]
) -> tuple[list[Prediction], Dataset]:
    """Pairs line n of the results with line n of the references."""
    count = min(len(lines), len(truths))
    if "".join(lines[count:] + truths[count:]).strip():  # blank lines at the end do not count
        raise CaptioningError(
            f"{results} has {len(lines):,} lines and {references} has {len(truths):,}. Neither "
            "names its images, so give each a line for each image, in the same order."
        )
    lines, truths = lines[:count], truths[:count]
    log.info("Read %s and %s line for line.", results, references)
    examples = [Example(n, f"line {n}", [x] if x.strip() else []) for n, x in enumerate(truths, 1)]
    dataset = Dataset("lines", references, examples, files=[references])
    return [Prediction(str(n), None, text) for n, text in enumerate(lines, 1)], dataset


def _in_listed_order(results: Path, lines: list[str], dataset: Dataset) -> list[Prediction]:
    """Pairs the results' lines with the one list of images in `dataset` that is as long."""
    lists: dict[str | None, list[Example]] = defaultdict(list)
    for example in dataset.examples:
        lists[example.split].append(example)
    fitting = [
        split
        for split, examples in lists.items()
        if len(examples) <= len(lines) and not "".join(lines[len(examples) :]).strip()
    ]
    fitting = fields.narrow(fitting, lambda split: split == split_in(results.name))
    if len(fitting) != 1:
        sizes = ", ".join(f"{len(x):,} {split or 'images'}" for split, x in lists.items())
        raise CaptioningError(
            f"{results} has {len(lines):,} lines and names no images, and {dataset.origin} lists "
            f"{sizes}. Give one list of images as --references, and a line for each of its images."
        )
    log.info("Read %s line for line with the list of %s images.", results, fitting[0] or "the")
    pairs = zip(lists[fitting[0]], lines, strict=False)
    return [Prediction(id_key(example.id), None, line) for example, line in pairs]


def _stem(name: object) -> str:
    """Returns a file's name without its folder and suffix."""
    file = posixpath.basename(str(name).replace("\\", "/")).strip()
    return posixpath.splitext(file)[0] if is_image_name(file) else id_key(file)


def _tail(name: object) -> str:
    """Returns a path's last folder and file name."""
    return "/".join(id_key(name).replace("\\", "/").split("/")[-2:])


def _matched(read: list[Prediction], dataset: Dataset, results: str | Path) -> list[Example]:
    """Returns the reference example for each result.

    It tries ids, second ids, paths and bare file names in turn, and uses the first of these that
    matches every result to a different image.
    """
    ways: list[tuple[str, Callable[[object], str]]] = [
        *((field, id_key) for field in ("id", "alias", "name")),
        *(("name", _tail), ("name", _stem), ("id", _stem), ("name", loose_name)),
    ]
    fewest, aliases = [x.image for x in read], [x.alias for x in read if x.alias]
    namings = [fewest, aliases] if len(aliases) == len(read) else [fewest]
    for field, form in ways:
        names = [form(getattr(example, field)) for example in dataset.examples]
        uses = Counter(names)
        known = {
            name: e for name, e in zip(names, dataset.examples, strict=True) if uses[name] == 1
        }
        for keys in namings:
            unknown = [key for key in keys if form(key) not in known]
            if not unknown and len(set(map(form, keys))) == len(keys):
                return [known[form(key)] for key in keys]
            fewest = min(fewest, unknown or keys, key=len)
    raise CaptioningError(
        f"{results}: image id {fewest[0]} is not in {dataset.origin}, or could be several of its "
        f"images ({len(fewest):,} of {len(read):,} ids). Its own ids are like "
        f"{dataset.examples[0].id}. Give the references of the captioned images."
    )


def _read_results(path: Path, source: Source, column: Any) -> list[Prediction]:
    """Reads a results file, leaving out the images that the model reports it could not caption.

    An empty caption is kept, and scores zero.
    """
    table = read_table(path, fields.Results(caption_column=column, cache=source.cache))
    chosen, failed = table.fields, []
    alias = chosen.alias if chosen.alias and fields.named(fields.ID, chosen.alias) else None
    found: dict[str, Prediction] = {}
    for row in records.rows_of(table):
        image, texts = records.image_in(row, table)[0], records.texts_in(row, table)
        fault = row.fault or (not any(texts) and row.values.get("error"))
        if fault:
            failed.append(Skip(image or row.place, str(fault)))
            continue
        records.refuse_word_numbers(path, [texts], allow_text=True)
        if not image or not texts or not isinstance(texts[0], str):
            raise CaptioningError(f"{path}: {row.place} lacks an id or a caption. {FORMAT}")
        key = id_key(image)
        # Distributed inference repeats some images to fill its last batch. A repeat counts once.
        earlier = [found[key].caption] if key in found else []
        if any(text != texts[0] for text in (*texts, *earlier)):
            raise CaptioningError(f"{path}: image id {key} has two captions. Keep one.")
        other = records.first_at(row, alias)
        found[key] = Prediction(key, None if other is None else id_key(other), texts[0])
    if failed:
        log.warning("%d left out of %s:\n%s", len(failed), path, listed(failed, 10))
    if not found:
        raise CaptioningError(f"{path} holds no results. {FORMAT}")
    first = next(iter(found.values()))
    log.info(
        "Read %s: images from %r, results from %r.\n  For example, %s: %s",
        *(
            path,
            ".".join(chosen.image),
            ".".join(chosen.captions[0]),
            first.image,
            first.caption[:200],
        ),
    )
    return list(found.values())

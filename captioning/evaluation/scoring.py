"""Scoring any model's captions against references, with METEOR where Java is installed."""

import importlib.util
import os
import posixpath
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioning.config.options import Config, Source, Tokenizer
from captioning.data import formats, tokenizers
from captioning.data.dataset import Dataset, Example, id_key
from captioning.data.formats import objects
from captioning.data.images import is_image_name
from captioning.data.sources import read_annotations, warn_of_unused_settings
from captioning.evaluation.metrics import References, Words, summarise
from captioning.system.console import log, reporting, waiting
from captioning.system.errors import CaptioningError

FORMAT = 'Results are a list of {"image_id": ..., "caption": "..."}, one for each image.'
ID_KEYS = ("image_id", "image", "file_name", "filename", "image_path", "img_id", "imgid", "id")
CAPTION_KEYS = ("caption", "prediction", "generated_text", "text")


def prepare_references(captions: Sequence[Sequence[str]], tokenizer: Tokenizer) -> References:
    """A model of format version 1 is scored as any other."""
    if len(captions) == 1:
        log.warning("CIDEr means nothing on one image: its weights come from the images scored.")
    tokenizer = "characters" if tokenizer == "v1" else tokenizer
    return References([[tokenizers.tokenize(x, tokenizer) for x in image] for image in captions])


def all_scores(
    captions: Sequence[Words], references: References
) -> tuple[dict[str, float], np.ndarray]:
    """The corpus scores, and each image's tallies."""
    tallies = references.tally(captions)
    return summarise(tallies) | meteor(captions, references.words), tallies


@reporting()
def score(
    results: str | Path,
    references: str | Path,
    *,
    tokenizer: Tokenizer | None = None,
    **reading: Any,
) -> dict[str, float]:
    """Score any model's captions. `references` is an annotation file or folder in any format.

    `reading` takes the settings of `Config` that say how it is read, such as `caption_column`.
    """
    source = Source.reading("score", data=str(references), **reading)
    tokenizer = Config(tokenizer=tokenizer).tokenizer  # which checks it
    captions = _read_results(Path(results), source.encoding)
    dataset = read_annotations(source)
    warn_of_unused_settings(source, dataset)
    matched = zip(captions.values(), _matched(list(captions), dataset, results), strict=True)
    if not (pairs := [(text, example.captions) for text, example in matched if example.captions]):
        raise CaptioningError(
            f"{references} has no captions for these images. Give a file that has."
        )
    if len(pairs) < (count := len(dataset.examples)):
        log.info("Scoring %d of the %d images in %s.", len(pairs), count, references)
    texts, known = zip(*pairs, strict=True)
    sides = texts, [captions[0] for captions in known]
    spaced = tokenizers.suited_to(sides[1]) == "spaces" and tokenizers.has_short_runs(texts)
    tokenizer = tokenizer or ("spaces" if spaced else "characters")
    tokenizers.announce((x for pair in zip(*sides, strict=True) for x in pair), tokenizer)
    words = [tokenizers.tokenize(text, tokenizer) for text in texts]
    return {"images": len(pairs)} | all_scores(words, prepare_references(known, tokenizer))[0]


def _stem(name: object) -> str:
    file = posixpath.basename(str(name).replace("\\", "/")).strip()
    return posixpath.splitext(file)[0] if is_image_name(file) else id_key(file)


def _matched(keys: list[str], dataset: Dataset, results: str | Path) -> list[Example]:
    """By the first way of naming that knows every key: ids, other ids, paths, or bare names."""
    ways: list[tuple[str, Callable[[object], str]]] = [
        *((field, id_key) for field in ("id", "alias", "name")),
        *((field, _stem) for field in ("name", "id")),
    ]
    fewest = keys
    for field, form in ways:
        names = [form(getattr(example, field)) for example in dataset.examples]
        uses = Counter(names)
        known = {
            name: e for name, e in zip(names, dataset.examples, strict=True) if uses[name] == 1
        }
        unknown = [key for key in keys if form(key) not in known]
        if not unknown and len(set(map(form, keys))) == len(keys):
            return [known[form(key)] for key in keys]
        fewest = min(fewest, unknown or keys, key=len)
    raise CaptioningError(
        f"{results}: image id {fewest[0]} is not in {dataset.origin}, or could be several of its "
        f"images ({len(fewest):,} of {len(keys):,} ids). Its own ids are like "
        f"{dataset.examples[0].id}. Give the references of the captioned images."
    )


def _read_results(path: Path, encoding: str | None) -> dict[str, str]:
    legacy = None if str(encoding).lower().startswith("utf") else encoding
    if objects.is_json(text := formats.text_of(path, legacy)):
        entries = list(objects.entries(objects.parse(path, text)))
    else:
        try:
            table = formats.read_lines(path, text, Source()).examples
        except CaptioningError as error:
            raise CaptioningError(f"{path} holds no results. {FORMAT}") from error
        entries = [(e.name, {"id": e.id, "caption": c}) for e in table for c in e.captions or [""]]
    captions: dict[str, str] = {}
    for place, entry in entries:
        fields = entry if isinstance(entry, dict) else {}
        image, caption = (
            next((fields[key] for key in keys if key in fields), None)
            for keys in (ID_KEYS, CAPTION_KEYS)
        )
        if isinstance(caption, list) and len(caption) == 1:
            (caption,) = caption
        if image is None or not isinstance(caption, str):
            raise CaptioningError(f"{path}: {place} lacks an id or a caption. {FORMAT}")
        if (key := id_key(image)) in captions:
            raise CaptioningError(f"{path}: image id {key} has two captions. Keep one.")
        captions[key] = caption
    if not captions:
        raise CaptioningError(f"{path} holds no results. {FORMAT}")
    return captions


def meteor(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> dict[str, float]:
    """`{"meteor": score}`; or nothing, if the extra is not installed or Java fails."""
    package = importlib.util.find_spec("pycocoevalcap")
    if os.environ.get("CAPTIONING_METEOR") == "0" or package is None:
        return {}
    if not shutil.which("java"):
        log.warning("METEOR is left out: it needs Java, and `java` is not on the PATH.")
        return {}
    jar = Path(next(iter(package.submodule_search_locations or [])), "meteor", "meteor-1.5.jar")
    most = max(map(len, references))  # the jar wants equal counts, and takes each image's best
    repeated = [image[n % len(image)] for image in references for n in range(most)]
    title = "Computing METEOR in Java, for some 20 seconds; CAPTIONING_METEOR=0 leaves it out"
    with waiting(title), tempfile.TemporaryDirectory() as folder:
        for name, lines in (("captions", captions), ("references", repeated)):
            text = "".join(" ".join(words) + "\n" for words in lines)
            Path(folder, name).write_text(text, encoding="utf-8")
        java = ["java", "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-jar", str(jar)]
        options = ["captions", "references", "-r", str(most), "-l", "en", "-norm", "-q"]
        # Left to itself, the jar loses this table when its path holds a space.
        options += ["-a", str(jar.parent / "data" / "paraphrase-en.gz")]
        try:
            done = subprocess.run(
                java + options,
                cwd=folder,
                capture_output=True,
                check=True,
                timeout=120 + len(captions),
            )
            return {"meteor": 100 * float(done.stdout.split()[-1])}
        except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
            cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[-200:]
            log.warning("METEOR is left out: Java failed (%s).", cause or error)
            return {}

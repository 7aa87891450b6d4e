"""Saves a split's captions for further analysis: arrays of every map, and a table by word."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import entr

from captioning.data.screening import Photo
from captioning.evaluation.grounding import Attended, Boxes, without_sentinel
from captioning.inference.caption import Caption
from captioning.system import files
from captioning.system.console import log
from captioning.viz.tables import Table

COLUMNS = ("log_prob", "entropy", "mass_in_box", "faithfulness")


def save_arrays(path: Path, photos: Sequence[Photo], captions: Sequence[Caption]) -> None:
    """Saves the words and maps in an .npz file, padded with empty words and zeros."""
    lengths = np.array([len(caption.words) for caption in captions])
    mask = np.arange(lengths.max()) < lengths[:, None]
    arrays = {}
    for name in ("words", "word_log_probs", "attention", "distribution"):
        rows = np.concatenate([getattr(caption, name) for caption in captions])
        arrays[name] = np.zeros((*mask.shape, *rows.shape[1:]), rows.dtype)
        arrays[name][mask] = rows
    ids = np.array([photo.example.id for photo in photos])
    if ids.dtype == object:
        ids = ids.astype(str)  # whole numbers beyond 64 bits
    arrays |= {"image_ids": ids, "lengths": lengths, "boxes": np.array(captions[0].boxes)}
    arrays["cut"] = np.array([caption.cut for caption in captions])
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    log.info("Arrays: %s", path)


def save_word_table(
    path: Path,
    photos: Sequence[Photo],
    captions: Sequence[Caption],
    losses: Sequence[np.ndarray],
    boxes: Boxes,
) -> None:
    """Saves each word's count and means, commonest first. `losses` fill `faithfulness`."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for photo, caption, lost in zip(photos, captions, losses, strict=True):
        maps = without_sentinel(caption.distribution)
        for n, word in enumerate(caption.words):
            found[word]["log_prob"].append(caption.word_log_probs[n])
            found[word]["entropy"].append(entr(maps[n]).sum())
            found[word]["faithfulness"].append(lost[n])
        for boxed in boxes.words_in(Attended(photo.example.id, caption.words, maps, caption.boxes)):
            mass = (boxed.alpha * boxed.share).sum()
            found[caption.words[boxed.position]]["mass_in_box"].append(mass)
    table = Table(["word", "count", *COLUMNS], [])
    for word, values in sorted(found.items(), key=lambda x: (-len(x[1]["log_prob"]), x[0])):
        means = (f"{np.mean(values[name]):.4f}" if values[name] else "" for name in COLUMNS)
        table.rows.append([word, str(len(values["log_prob"])), *means])
    files.write_text(path, table.csv())
    log.info("Table by word: %s", path)

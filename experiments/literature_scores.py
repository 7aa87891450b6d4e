"""Scores a study's stored captions in the ways that papers on Flickr8k report.

Xu et al. give BLEU without the brevity penalty, and others give it with. METEOR is slow to start,
so it is computed here once for all runs. No score but CIDEr is a mean over images, so each image
gets its jackknife pseudo-value, from which the tables work out the means and their intervals.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from captioning.config.settings import Source
from captioning.data import tokenizers
from captioning.data.sources import load_dataset
from captioning.evaluation import metrics
from captioning.evaluation.meteor import run_meteor
from captioning.evaluation.metrics import References, Words
from captioning.evaluation.statistics import image_scores
from experiments.study_results import Results, read_rows, write_rows
from experiments.trials import Row

FILE = "scores.csv.gz"
BLEU = tuple(f"bleu{n}" for n in (1, 2, 3, 4))
UNPENALISED = tuple(f"{name}_unpenalised" for name in BLEU)
KEY = ("arm", "seed", "readout", "image_id")

# METEOR 1.5's parameters for English. The matches are exact, by stem, by synonym and by paraphrase.
ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
MATCH_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
# The columns of its statistics. Each pair is for the caption and then for the reference.
WORDS, FUNCTION_WORDS, MATCHES = slice(0, 2), slice(2, 4), slice(4, 20)
CHUNKS, MATCHED = 20, slice(21, 23)


def read(results: Results) -> list[Row]:
    """Returns a row of scores for each caption that has been scored."""
    file = results.folder / FILE
    return read_rows(file) if file.exists() else []


def update(results: Results, data: str) -> None:
    """Scores the captions against the references in `data`, unless all of them have scores."""
    captions = results.captions
    if list(map(_key, read(results))) == list(map(_key, captions)):
        return
    tokenizer = results.runs[0]["settings"]["tokenizer"]
    truths = {
        str(example.id): [tokenizers.tokenize(text, tokenizer) for text in example.captions]
        for example in load_dataset(Source(data=data)).examples
    }
    words = [tokenizers.tokenize(row["caption"], tokenizer) for row in captions]
    references = [truths[str(row["image_id"])] for row in captions]
    statistics = meteor_statistics(words, references)

    evaluations: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, row in enumerate(captions):
        evaluations[_key(row)[:-1]].append(number)
    rows = [{name: row[name] for name in KEY} for row in captions]
    for numbers in evaluations.values():
        tallies = References([references[n] for n in numbers]).tally([words[n] for n in numbers])
        scores = image_scores(tallies, bleu_both_ways)
        if statistics is not None:
            scores |= image_scores(statistics[numbers], meteor)
        for place, number in enumerate(numbers):
            rows[number] |= {name: f"{values[place]:.1f}" for name, values in scores.items()}
    write_rows(results.folder / FILE, list(rows[0]), rows)


def _key(row: Row) -> tuple[str, ...]:
    return tuple(str(row[name]) for name in KEY)


def bleu_both_ways(tallies: np.ndarray) -> dict[str, np.ndarray]:
    """Returns BLEU-1 to 4 with and without the brevity penalty, from tallies as `metrics` has."""
    never_brief = tallies.copy()
    never_brief[..., metrics.REFERENCE_LENGTH] = 0
    penalised, unpenalised = metrics.scores(tallies), metrics.scores(never_brief)
    found = {name: penalised[name] for name in BLEU}
    return found | {new: unpenalised[name] for new, name in zip(UNPENALISED, BLEU, strict=True)}


def meteor_statistics(
    captions: Sequence[Words], references: Sequence[Sequence[Words]]
) -> np.ndarray | None:
    """Returns METEOR's 23 counts for each caption, or None if it cannot be computed here."""
    output = run_meteor(captions, references, "-ssOut", "Computing METEOR for all the captions")
    if output is None:
        return None
    counts = np.loadtxt(output.splitlines(), ndmin=2)
    # In a corpus's score, a caption that matches a reference in one piece counts as no chunk.
    is_whole = (counts[:, WORDS] == counts[:, MATCHED]).all(1) & (counts[:, CHUNKS] == 1)
    counts[is_whole, CHUNKS] = 0
    return counts


def meteor(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Returns METEOR from counts that are averaged over images: (..., 23) -> (...).

    The formula is that of Denkowski and Lavie (2014).
    """
    function_words = counts[..., FUNCTION_WORDS]
    length = DELTA * (counts[..., WORDS] - function_words) + (1 - DELTA) * function_words
    # (..., kind of match, content or function word, caption or reference)
    matches = counts[..., MATCHES].reshape(*counts.shape[:-1], 4, 2, 2)
    matched = np.einsum("...kws,k,w->...s", matches, MATCH_WEIGHTS, [DELTA, 1 - DELTA])
    precision, recall = np.moveaxis(matched / np.maximum(length, 1e-12), -1, 0)
    mean = precision * recall / np.maximum(ALPHA * precision + (1 - ALPHA) * recall, 1e-12)
    fragmentation = counts[..., CHUNKS] / np.maximum(counts[..., MATCHED].mean(-1), 1e-12)
    return {"meteor": 100 * mean * (1 - GAMMA * fragmentation**BETA)}

import random

import pytest
from nltk.translate.bleu_score import corpus_bleu
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from captioning.evaluation.metrics import CIDER, References, summarise

CAPTIONS = {
    n: [f"a {a} on the grass", f"one {a} runs by"]
    for n, a in enumerate(["dog", "cat", "cow", "yak", "hen"])
}


def corpus(seed, shortest):
    rng = random.Random(seed)

    def sentence():
        return rng.choices("abcdefg", weights=[9, 5, 3, 2, 1, 1, 0.1], k=rng.randint(shortest, 14))

    references = [[sentence() for _ in range(rng.choice((1, 2, 5, 7)))] for _ in range(40)]
    references[0][0] *= 30
    return [sentence() for _ in references], references


@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_pycocoevalcaps(seed):
    captions, references = corpus(seed, shortest=1)
    results = {n: [" ".join(words)] for n, words in enumerate(captions)}
    truth = {n: [" ".join(words) for words in image] for n, image in enumerate(references)}
    (bleu, _), (rouge, _), (cider, each) = (
        s.compute_score(truth, results) for s in (Bleu(4), Rouge(), Cider())
    )
    tallies = References(references).tally(captions)
    assert list(summarise(tallies).values()) == pytest.approx(
        [100 * x for x in (*bleu, rouge, cider)]
    )
    assert tallies[:, CIDER] == pytest.approx(each, abs=1e-9)


def test_bleu_equals_nltks():
    captions, references = corpus(0, shortest=4)
    found = summarise(References(references).tally(captions))["bleu4"]
    assert found == pytest.approx(100 * corpus_bleu(references, captions))


@pytest.fixture
def score(cli, write_json):
    annotations = [{"image_id": n, "caption": text} for n in CAPTIONS for text in CAPTIONS[n]]
    references = write_json(
        "references.json", {"images": [{"id": n} for n in CAPTIONS], "annotations": annotations}
    )

    def run(*pairs):
        results = write_json(
            "results.json", [{"image_id": n, "caption": text} for n, text in pairs]
        )
        return cli("score", results, "--json", references=references)

    return run


def test_no_shared_word_scores_zero(score):
    assert score((0, "zebra stripes"), (1, "")).json == dict.fromkeys(
        summarise(References([[["a"]]]).tally([["a"]])), 0
    ) | {"images": 2}


def test_a_part_of_the_images_is_scored_with_its_count(score):
    outcome = score((0.0, "A dog on the grass."), ("3", "one yak runs by"))
    assert (outcome.json["images"], outcome.json["bleu4"]) == (
        2,
        100,
    ) and "2 of the 5" in outcome.err


@pytest.mark.parametrize("gap", ["\r", "\n", "\u2028"])
def test_line_breaks_move_nothing(score, gap):
    assert (
        score((0, f"a dog{gap}runs"), (1, "a cat")).json
        == score((0, "a dog runs"), (1, "a cat")).json
    )


def test_one_image_brings_a_warning(score):
    assert "CIDEr means nothing" in score((0, "a dog")).err


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "holds no results"),
        ([(77, "a")], "id 77 is not in"),
        ([(2, "a"), (2, "b")], "id 2 has two"),
        ([(2, None)], "entry 1"),
    ],
)
def test_bad_results_are_refused(score, pairs, message):
    outcome = score(*pairs)
    assert outcome.code == 1 and message in outcome.err and not outcome.out


@pytest.mark.parametrize(
    ("java", "reason"), [(None, "needs Java"), ("echo out of heap >&2; exit 1", "out of heap")]
)
def test_the_other_scores_survive_meteor(score, tmp_path, monkeypatch, java, reason):
    monkeypatch.delenv("CAPTIONING_METEOR")
    monkeypatch.setenv("PATH", str(tmp_path))
    if java:
        (tmp_path / "java").write_text(f"#!/bin/sh\n{java}\n")
        (tmp_path / "java").chmod(0o755)
    outcome = score((0, "a dog"), (1, "a cat"))
    assert "meteor" not in outcome.json and outcome.json["bleu1"] > 0 and reason in outcome.err

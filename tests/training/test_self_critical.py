"""The self-critical stage."""

import itertools
import math

import pytest
import torch
from pycocoevalcap.cider.cider import Cider as ReferenceCider
from torch.testing import assert_close

import captioning
from captioning.comparison import report
from captioning.comparison.results import read_results
from captioning.data.dataset import Example
from captioning.data.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from captioning.model.attention.readouts import Expected, Pick, Readout, Sample
from captioning.model.teacher_forcing import pad
from captioning.runs.folder import Run
from captioning.runs.formats import read_tensors
from captioning.training import final_evaluation, loop, preparation, self_critical
from captioning.training.batches import Batch
from captioning.training.estimators import Forcing
from captioning.training.objective import Objective
from tests.support import gradient, rows, small_batch, small_model
from tests.training.test_interruptions import Crash, assert_same

VOCABULARY = Vocabulary(["dog", "cat"])
EXAMPLES = [
    Example("x", "x", ["dog", "dog cat", "a dog"]),
    Example(7, "y", ["cat cat", "a bird"]),
    Example("z", "z", ["a bird"]),
]


@pytest.fixture(autouse=True)
def no_overlays(monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)


def test_the_reward_is_cider_with_the_end_token_and_the_training_splits_weights():
    cider = self_critical.Cider(EXAMPLES, VOCABULARY)
    references = {n: [f"{text} <end>" for text in e.captions] for n, e in enumerate(EXAMPLES)}
    for text in ("dog <end>", "dog", "cat cat <end>", "dog <unk> cat <end>", "<end>"):
        _, expected = ReferenceCider().compute_score(references, {n: [text] for n in range(3)})
        tokens = torch.tensor([VOCABULARY.words.index(word) for word in text.split()] + [PAD])
        found = cider([7, "x"], tokens.expand(2, 1, -1))
        assert found[:, 0].tolist() == pytest.approx(expected[[1, 0]])


@pytest.mark.parametrize(
    ("attention", "settings"),
    [
        ("soft", {"decoder": "xu"}),
        ("soft", {}),
        ("hard", {"estimator": "exact"}),
        ("hard", {"samples": 64}),
    ],
    ids=str,
)
def test_the_mean_gradient_is_that_of_the_expected_reward(attention, settings):
    config, decoder = small_model(attention, words=6, **settings)
    decoder.output.bias.data[[PAD, START, UNKNOWN]] = -50
    cider, features = self_critical.Cider(EXAMPLES, VOCABULARY), small_batch()[0][:1]
    every = pad([[[END], *([word, last] for word in (4, 5) for last in (4, 5, END))]])
    forcing = Forcing(decoder, features, every)
    log_prob = forcing.trace(Expected()).log_prob
    if attention == "hard":
        table = forcing.cell_log_probs()
        log_prob = (table.log_alpha + table.log_prob).logsumexp(-1) * table.mask
    chances = log_prob.sum(-1).exp()
    assert chances.sum().item() == pytest.approx(1)
    truth = gradient(-(chances * cider(["x"], every)).sum(), decoder)

    word_loss = self_critical.SelfCritical(
        cider, Sample() if attention == "hard" else Expected(), 1
    )
    batch = Batch(features.expand(10_000, -1, -1), every, 0, ["x"] * 10_000)
    loss = Objective(decoder, config, word_loss)(batch)
    assert (gradient(loss.total, decoder) / 50_000 - truth).norm() < 0.06 * truth.norm()
    expected = 100 * (chances * cider(["x"], every)).sum().item()
    assert loss.sums["reward"].item() / 50_000 == pytest.approx(expected, rel=0.05)


class Along(Readout):
    def __init__(self, path):
        self.path = path

    def __call__(self, log_alpha, position):
        return Pick.one_cell(self.path[position], log_alpha)


@pytest.mark.parametrize("decoder", ["xu", "votes"])
def test_under_a_path_estimator_it_is_that_of_the_reward_over_words_and_cells(decoder):
    config, model = small_model("hard", words=6, decoder=decoder, estimator="leave-one-out")
    model.output.bias.data[[PAD, START, UNKNOWN]] = -50
    model.output.weight.data *= 3  # so that the cell decides the word
    cider, features = self_critical.Cider(EXAMPLES, VOCABULARY), small_batch()[0][:1]
    every = pad([[[END], *([word, last] for word in (4, 5) for last in (4, 5, END))]])
    chances = 0
    for path in map(torch.tensor, itertools.product(range(4), repeat=2)):
        trace = model(features, every, Along(path))
        repeats = 4 ** (~trace.mask).sum(-1)  # a caption of one word is met on four paths
        chances = chances + (trace.log_prob + trace.log_pick).sum(-1).exp() / repeats
    assert chances.sum().item() == pytest.approx(1)
    value = -(chances * cider(["x"], every)).sum()

    truth = gradient(value, model)

    def error(keep_cells, images):
        word_loss = self_critical.SelfCritical(cider, Sample(), 1, keep_cells)
        batch = Batch(features.expand(images, -1, -1), every, 0, ["x"] * images)
        found = gradient(Objective(model, config, word_loss)(batch).total / (5 * images), model)
        return (found - truth).norm() / truth.norm()

    assert error(True, 24_000) < 0.1  # three times the noise of the draws
    assert error(False, 2000) > 0.3  # cells that are drawn afresh


def test_every_weight_learns_under_autocast():
    config, decoder = small_model(words=6)
    word_loss = self_critical.SelfCritical(self_critical.Cider(EXAMPLES, VOCABULARY), Expected(), 4)
    with torch.autocast("cpu", torch.bfloat16):
        loss = Objective(decoder.float(), config, word_loss)(
            Batch(*small_batch(), 0, ["x", 7, "x"])
        )
    loss.total.backward()
    assert all(x.grad.any() for x in decoder.parameters() if x.requires_grad)


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_it_resumes_bit_for_bit_in_either_stage(tiny, tmp_path, monkeypatch, kind):
    settings = tiny | {"train_images": 8, "checkpoint_seconds": 0, "reward": "cider"}

    def train(name):
        captioning.train(captioning.Config(kind, **settings, reward_epochs=2, out=tmp_path / name))

    train("unbroken")
    assert [row["epoch"] for row in rows(tmp_path / "unbroken") if "reward" in row] == [3, 4]
    calls, rate = itertools.count(), loop.learning_rate

    def crashing(*arguments):
        if next(calls) % 2:  # after every step
            raise Crash
        return rate(*arguments)

    monkeypatch.setattr(loop, "learning_rate", crashing)
    for _ in range(7):
        with pytest.raises(Crash):
            train("broken")
    train("broken")
    assert_same(tmp_path / "broken", tmp_path / "unbroken")
    ours, theirs = (
        read_tensors(tmp_path / n / "last.safetensors", "checkpoint")[0]
        for n in ("broken", "unbroken")
    )
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(("ciders", "stage"), [([5, 9, 7], "reward"), ([5, 4, 3], "likelihood")])
def test_with_init_it_is_the_only_stage_and_the_better_is_kept(
    cli, tiny, runs, tmp_path, monkeypatch, ciders, stage
):
    scripted = iter(ciders)
    monkeypatch.setattr(preparation, "summarise", lambda _: {"cider": next(scripted), "bleu4": 0})
    settings = {"init": runs / "soft", "reward": "cider", "reward_epochs": 2, "train_images": 8}
    outcome = cli("train", "soft", **tiny | settings, out=tmp_path)
    assert "--epochs does nothing" in outcome.err and Run(tmp_path).summary()["stage"] == stage
    assert ("Kept the self-critical" if stage == "reward" else "Kept the model from") in outcome.out
    assert all(math.isfinite(row["reward"]) for row in rows(tmp_path) if "loss" in row)
    start, kept = (captioning.load(run).decoder.output.weight for run in (runs / "soft", tmp_path))
    assert torch.equal(start, kept) == (stage == "likelihood")
    results = read_results([tmp_path], {str(tmp_path): "tuned"})
    assert list(report.curves(results, {"tuned": "tuned"})) == list(report.CURVES.values())[1:]

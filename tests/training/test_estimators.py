"""The estimators against the exact gradient, found by enumerating every path of cells."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from captioning import CaptioningError
from captioning.data.vocabulary import END
from captioning.extend import Reinforce, Xu, check
from captioning.model.attention import readouts
from captioning.training.objective import Objective
from tests.support import EXAMPLES, batch_of, gradient, small_batch, small_model, teacher_force

TOKENS = torch.tensor([[[4, 5, END]]])
PATHS = list(itertools.product(range(2), repeat=3))
UNBIASED = ["reinforce", "paper", "leave-one-out", "soft-baseline", "learned-baseline"]
BARE = {
    "entropy_weight": 0.0,
    "expected_share": 0.0,
    "reinforce_weight": 1.0,
    "label_smoothing": 0.0,
}


def setting(estimator, discount=1.0):
    """A model of two cells that matter, so that every term of the gradient is large."""
    torch.manual_seed(0)
    config, decoder = small_model(
        "hard", decoder="xu", estimator=estimator, discount=discount, **BARE
    )
    decoder.deep_state.weight.data *= 5
    decoder.cells.places = decoder.cells.places[:2]
    return Objective(decoder, config).double(), torch.rand(1, 2, 6, dtype=torch.float64) ** 4


def along(paths):
    """A read-out that takes each slot along its own path."""

    class Along(readouts.Readout):
        def __call__(self, log_alpha, position):
            return readouts.Pick.one_cell(torch.tensor(paths)[None, :, position[0, 0]], log_alpha)

    return Along()


def enumerate_paths(objective, features):
    """Each path's probability, and the gradient of -E[log p(y | s)]."""
    trace = teacher_force(objective.decoder, features, TOKENS, along(PATHS), samples=len(PATHS))
    chances = (trace.weights * trace.log_alpha.exp()).sum(-1).prod(-1)[0]
    bound = chances @ trace.log_prob.sum(-1)[0]
    return (
        dict(zip(PATHS, chances.tolist(), strict=True)),
        gradient(-bound, objective.decoder),
        bound.item(),
    )


def fit_baseline(objective, features):
    """Trains the baseline's network alone, on the loss that the estimator gives it."""
    optimizer = torch.optim.Adam(objective.estimator.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        objective(batch_of(features, TOKENS.expand(1, 8, 3))).total.backward()
        optimizer.step()


def moments(estimator, monkeypatch, discount=1.0):
    """The estimator's exact mean and variance, over every draw that it could make."""
    objective, features = setting(estimator, discount)
    chances, truth, bound = enumerate_paths(objective, features)
    if estimator == "learned-baseline":
        fit_baseline(objective, features)
    mean = square = 0
    for draw in itertools.product(PATHS, repeat=objective.settings.samples):
        slots = [PATHS[0], *draw] if estimator == "soft-baseline" else draw
        if estimator == "paper":
            objective.estimator.baseline.fill_(bound / 3)  # where the moving average settles
        with monkeypatch.context() as patch:
            patch.setattr(readouts.Sample, "__call__", staticmethod(along(slots)))
            estimate = gradient(objective(batch_of(features, TOKENS)).total, objective.decoder)
        chance = math.prod(chances[path] for path in draw)
        mean, square = mean + chance * estimate, square + chance * estimate.square()
    return mean, (square - mean.square()).sum() * objective.settings.samples, truth


@pytest.mark.parametrize("estimator", UNBIASED)
def test_the_mean_gradient_is_the_true_one(estimator, monkeypatch):
    mean, _, truth = moments(estimator, monkeypatch)
    assert_close(mean, truth)


def test_a_discount_brings_a_bias(monkeypatch):
    mean, _, truth = moments("leave-one-out", monkeypatch, discount=0.5)
    assert (mean - truth).abs().max() > 1e-4


@pytest.mark.parametrize("estimator", UNBIASED[1:])
def test_a_baseline_lowers_the_variance_per_sample(estimator, monkeypatch):
    assert moments(estimator, monkeypatch)[1] < moments("reinforce", monkeypatch)[1] / 2


@pytest.mark.parametrize(("estimator", "unbiased"), [("leave-one-out", True), ("gumbel", False)])
def test_real_draws_reach_the_truth_unless_the_estimator_is_biased(estimator, unbiased):
    objective, features = setting(estimator)
    objective.decoder.score.v.data *= 4
    trace = teacher_force(objective.decoder, features, TOKENS, along(PATHS), samples=len(PATHS))
    chances = (trace.weights * trace.log_alpha.exp()).sum(-1).prod(-1)[0]
    truth = gradient(-chances @ trace.log_prob.sum(-1)[0], objective.decoder.score)
    loss = objective(batch_of(features, TOKENS.expand(1, 40_000, 3))).total / 40_000
    error = (gradient(loss, objective.decoder.score) - truth).norm() / truth.norm()
    assert error < 0.03 if unbiased else error > 0.1


def test_the_papers_baseline_is_a_moving_average_of_earlier_batches():
    objective, features = setting("paper")
    first, second = (objective(batch_of(features, TOKENS)).sums for _ in range(2))
    assert first["baseline"] == 0
    assert_close(second["baseline"] / 3, -0.1 * first["nll"])
    assert_close(3 * objective.estimator.baseline, -0.09 * first["nll"] - 0.1 * second["nll"])


@pytest.mark.parametrize("attention", ["soft", "hard"])
def test_the_paper_preset_has_the_gradient_of_the_authors_code(attention):
    """Their formulas, on their batch: 64 captions of one length, and 196 cells.

    Their REINFORCE term is over a caption's length, for which ours takes COCO's mean, 11.4.
    """
    sizes = {"side": 14, "preset": "paper"} | ({"expected_share": 0} if attention == "hard" else {})
    config, decoder = small_model(attention, **sizes)
    features, tokens = torch.rand(64, 196, 6).double(), torch.randint(4, 9, (64, 1, 11))
    objective, baseline = Objective(decoder, config).double(), 2.0
    if attention == "hard":
        objective.estimator.baseline.fill_(-baseline)
    torch.manual_seed(1)
    ours = objective(batch_of(features, tokens)).total / 64
    torch.manual_seed(1)
    trace = decoder(features, tokens, readouts.Sample() if attention == "hard" else None)
    cost, alpha = -trace.log_prob[:, 0], trace.log_alpha[:, 0].exp()  # (64, T), (64, T, 196)
    theirs = cost.sum(1).mean()
    if attention == "soft":
        theirs = theirs + (1 - alpha.sum(1)).square().sum(0).mean()
    else:  # they give the gradient by alpha
        advantage = (baseline - cost.mean(1))[:, None, None] * 11 / 11.4
        slope = advantage / 10 * -trace.weights[:, 0] / alpha + 0.002 * (alpha.log() + 1)
        theirs = theirs + (slope.detach() * alpha).sum()
    for part in (decoder, decoder.score):
        found, truth = (
            torch.cat([g.flatten() for g in torch.autograd.grad(x, trained, retain_graph=True)])
            for trained in [[p for p in part.parameters() if p.requires_grad]]
            for x in (ours, theirs)
        )
        assert (found - truth).norm() < 0.015 * truth.norm()


@pytest.mark.parametrize(
    ("settings", "progress", "share"),
    [
        ({"estimator": "paper"}, 1, 0.5),
        ({"anneal": 0.5}, 0, 1),
        ({"anneal": 0.5}, 0.375, 0.25),
        ({"anneal": 0.5}, 0.5, 0),
    ],
)
def test_the_share_of_steps_on_the_expected_context(settings, progress, share):
    config, decoder = small_model("hard", **settings)
    objective, features = Objective(decoder, config).double(), small_batch()[0][:1]
    with torch.no_grad():
        soft = [
            "baseline" not in objective(batch_of(features, TOKENS), progress).sums
            for _ in range(150)
        ]
    assert sum(soft) / 150 == pytest.approx(share, abs=0.12 if 0 < share < 1 else 0)


@pytest.mark.parametrize(("decay", "weight"), [(False, 0.4), (True, 0.1)])
def test_entropy_is_rewarded(decay, weight):
    losses = []
    for entropy_weight in (0.0, 0.4):
        torch.manual_seed(0)
        config, decoder = small_model("hard", entropy_weight=entropy_weight, entropy_decay=decay)
        losses.append(Objective(decoder, config)(batch_of(*small_batch()), 0.75))
    assert_close(losses[0].total - losses[1].total, weight * losses[0].sums["entropy"])


def test_a_baseline_that_has_seen_the_words_cell_would_be_biased(monkeypatch):
    """So the enumeration can tell whether `hidden` is taken before the cell is read."""

    def with_the_later_state(self, *arguments, recur=Xu.recur):
        state, deep, attention = recur(self, *arguments)
        return state, deep, attention._replace(hidden=state.hidden)

    monkeypatch.setattr(Xu, "recur", with_the_later_state)
    mean, _, truth = moments("learned-baseline", monkeypatch)
    assert (mean - truth).abs().max() > 1e-4
    with pytest.raises(CaptioningError, match="check of hidden"):
        check(Xu)


def test_the_learned_baseline_names_the_remedy_for_a_decoder_without_a_state():
    config, decoder = small_model("hard", decoder=EXAMPLES[1], estimator="learned-baseline")
    assert decoder(*small_batch()).hidden is None
    with pytest.raises(CaptioningError, match=r"attention\._replace\(hidden"):
        Objective(decoder, config)(batch_of(*small_batch()))


def test_an_estimators_values_are_logged_as_they_were_given():
    class Logging(Reinforce):
        def forward(self, forcing):
            estimate = super().forward(forcing)
            per_token = torch.where(estimate.trace.mask, 2.0, 99.0)
            logged = {"number": 0.25, "tensor": torch.tensor([1.0, 5.0]), "per_token": per_token}
            return estimate._replace(logged=logged)

    config, decoder = small_model("hard", estimator="reinforce", samples=3)
    objective, batch = Objective(decoder, config), batch_of(*small_batch())
    objective.estimator = Logging(config)
    sums = objective(batch).sums
    found = [sums[name].item() / batch.token_count for name in ("number", "tensor", "per_token")]
    assert found == pytest.approx([0.25, 3, 2])

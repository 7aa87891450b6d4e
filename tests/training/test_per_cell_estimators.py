"""The estimators of `votes`, against enumeration over the plain model's own distributions."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from benchmarks import plain as plain_model
from benchmarks.plain_weights import in_plain_names, plain_copy
from captioning.data.vocabulary import END, PAD, START
from captioning.model import votes
from captioning.model.attention import readouts
from captioning.training.estimators import Forcing, _without_each
from captioning.training.objective import Likelihood, Objective, Targets
from tests.support import batch_of, gradient, small_batch, small_model

TOKENS, CELLS = torch.tensor([[[4, 5, END]]]), 4


def model(estimator, **settings):
    torch.manual_seed(0)
    bare = {"label_smoothing": 0, "entropy_weight": 0}
    config, decoder = small_model("hard", estimator=estimator, **bare | settings)
    decoder.deep_cell.weight.data *= 3
    decoder.score.v.data *= 3
    return Objective(decoder, config).double(), small_batch()[0][:1]


def by_the_equations(plain, features):
    """alpha and p(word | i), both (T, L)."""
    a, keys, state = plain.begin(features)
    alphas, chances = [], []
    for previous, word in itertools.pairwise([START, *TOKENS[0, 0].tolist()]):
        alpha, logits, state = plain.votes(a, keys, state, torch.tensor([previous]))
        alphas.append(alpha[0])
        chances.append(logits[0].softmax(-1)[:, word])
    return torch.stack(alphas), torch.stack(chances)


def bound(alpha, chance, count):
    """E[log mean_k p(word | s_k)], over every draw of `count` cells, summed over the words."""
    draws = torch.tensor(list(itertools.product(range(CELLS), repeat=count)))
    return (alpha[:, draws].prod(-1) * chance[:, draws].mean(-1).log()).sum()


def assert_same_gradients(objective, plain):
    assert_close(
        in_plain_names({name: p.grad for name, p in objective.decoder.named_parameters()}),
        {name: p.grad for name, p in plain.named_parameters() if p.requires_grad},
    )


def test_exact_is_the_log_of_the_sum_over_all_paths_of_cells():
    objective, features = model("exact")
    alpha, chance = by_the_equations(
        plain := plain_copy(objective.decoder, objective.settings), features
    )
    paths = torch.tensor(list(itertools.product(range(CELLS), repeat=3)))
    truth = -(alpha * chance)[range(3), paths].prod(-1).sum().log()
    loss = objective(batch_of(features, TOKENS)).total
    assert_close(loss, truth)
    (loss + truth).backward()
    assert_same_gradients(objective, plain)


@pytest.mark.parametrize(("count", "shared"), [(2, False), (3, False), (2, True)])
def test_vimcos_mean_gradient_is_that_of_its_bound(count, shared, monkeypatch):
    objective, features = model("vimco", samples=count, shared_draws=shared)
    alpha, chance = by_the_equations(
        plain := plain_copy(objective.decoder, objective.settings), features
    )
    (-bound(alpha, chance, count)).backward()
    forcing = Forcing(objective.decoder, features, TOKENS)
    for cells in itertools.product(range(CELLS), repeat=count):
        name = "draw_shared" if shared else "draw"
        monkeypatch.setattr(votes, name, lambda *_, c=cells: torch.tensor(c).expand(1, 3, -1))
        trace, choice, *_ = objective.estimator(forcing)
        odds = alpha[:, cells].prod(-1).detach()  # each word's draws are its own
        (-(odds * (trace.log_prob + choice)).sum()).backward()
    assert_same_gradients(objective, plain)


def test_with_real_draws_the_bound_tightens_towards_the_exact_likelihood():
    found = {}
    for count in (2, 3, 200):
        objective, features = model("vimco", samples=count)
        loss = objective(batch_of(features, TOKENS.expand(1, 8000, 3)))
        found[count] = -loss.sums["nll"].item() / 8000
    alpha, chance = by_the_equations(plain_copy(objective.decoder, objective.settings), features)
    exact = (alpha * chance).sum(-1).log().sum()
    truths = [x.item() for x in (bound(alpha, chance, 2), bound(alpha, chance, 3), exact)]
    assert list(found.values()) == pytest.approx(truths, abs=0.02)
    assert truths[0] < truths[1] < truths[2]


@pytest.mark.parametrize("estimator", ["leave-one-out", "soft-baseline"])
def test_under_votes_a_path_estimator_needs_no_later_word(estimator):
    objective, features = model(estimator)
    assert objective.settings.discount == 0
    alpha, chance = by_the_equations(
        plain := plain_copy(objective.decoder, objective.settings), features
    )
    (truth,) = torch.autograd.grad(-bound(alpha, chance, 1), plain.w.weight)
    loss = objective(batch_of(features, TOKENS.expand(1, 20_000, 3))).total / 20_000
    (found,) = torch.autograd.grad(loss, objective.decoder.score.w.weight)
    assert (found - truth).norm() < 0.05 * truth.norm()


def test_leaving_one_out_when_it_is_all_of_the_sum():
    f = torch.tensor([0.0, -60, -70])
    expected = [torch.tensor(x).logsumexp(0) for x in ([-65.0, -60, -70], [0.0, -35], [0.0, -30])]
    assert_close(_without_each(f), torch.stack(expected))


def test_the_posterior_is_bayes_rule():
    objective, features = model("exact")
    alpha, chance = by_the_equations(plain_copy(objective.decoder, objective.settings), features)
    found = Forcing(objective.decoder, features, TOKENS).cell_log_probs().posterior[0, 0]
    assert_close(found, alpha * chance / (alpha * chance).sum(-1, keepdim=True))


@pytest.mark.parametrize("estimator", ["vimco", "exact", "leave-one-out", "gumbel"])
def test_any_word_loss_goes_with_any_estimator(estimator):
    class ByImageId(Likelihood):
        def targets(self, decoder, batch):
            return Targets(batch.tokens, torch.tensor(batch.ids).double()[:, None])

    objective, features = model(estimator)
    gradients = []
    for word_loss in (Likelihood(0), ByImageId(0)):
        objective.word_loss = word_loss
        torch.manual_seed(0)
        gradients.append(
            gradient(objective(batch_of(features, TOKENS)._replace(ids=[-3])).total, objective)
        )
    assert_close(gradients[1], -3 * gradients[0])


def test_shared_draws_leave_the_gradient_unbiased():
    objective, features = model("vimco", samples=2, shared_draws=True)
    objective.decoder.output.weight.data *= 2
    plain = plain_copy(objective.decoder, objective.settings)
    (truth,) = torch.autograd.grad(-bound(*by_the_equations(plain, features), 2), plain.w.weight)
    forcing = Forcing(objective.decoder, features.expand(4000, -1, -1), TOKENS.expand(4000, 1, 3))
    trace, choice, *_ = objective.estimator(forcing)
    loss = -(trace.log_prob + choice).sum() / 4000
    (found,) = torch.autograd.grad(loss, objective.decoder.score.w.weight)
    assert (found - truth).norm() < 0.1 * truth.norm()


@pytest.mark.parametrize("estimator", ["exact", "vimco"])
def test_label_smoothing_is_that_of_a_cell_drawn_from_alpha(estimator):
    objective, features = model(estimator, label_smoothing=0.3, samples=1000)
    plain = plain_copy(objective.decoder, objective.settings)
    a, keys, state = plain.begin(features)
    truth = 0
    for previous, word in itertools.pairwise([START, *TOKENS[0, 0].tolist()]):
        alpha, logits, state = plain.votes(a, keys, state, torch.tensor([previous]))
        log_p = logits[0].log_softmax(-1)
        truth -= 0.7 * (alpha[0] @ log_p[:, word].exp()).log() + 0.3 * alpha[0] @ log_p.mean(-1)
    found = objective(batch_of(features, TOKENS.expand(1, 20, 3))).sums["loss"] / 20
    assert found.item() == pytest.approx(truth.item(), abs=1e-9 if estimator == "exact" else 0.02)


@pytest.mark.parametrize(
    ("decoder", "estimator"), [("xu", "paper"), ("votes", "paper"), ("votes", "vimco")]
)
def test_the_plain_hard_losses_have_the_packages_gradients(decoder, estimator, monkeypatch):
    def likeliest(alpha, count):  # in place of chance, so that both sides draw the same cells
        return alpha.topk(count).indices

    for module in (readouts, votes):
        monkeypatch.setattr(module, "draw", likeliest)
    monkeypatch.setattr(plain_model, "draw", likeliest)
    bare = {"label_smoothing": 0, "entropy_weight": 0, "expected_share": 0, "reinforce_weight": 1}
    samples = 3 if estimator == "vimco" else 1
    config, ours = small_model(
        "hard", decoder=decoder, estimator=estimator, samples=samples, **bare
    )
    objective, plain = Objective(ours, config).double(), plain_copy(ours, config)
    features, tokens = small_batch()
    features, tokens = features[[0, 2]], tokens[[0, 2], :2]
    rows = features.repeat_interleave(2, 0), tokens.flatten(0, 1)
    for _ in range(2):  # the second time, the moving average has moved
        (objective(batch_of(features, tokens)).total / (tokens != PAD).sum()).backward()
        (plain.vimco_loss(*rows, 3) if samples > 1 else plain.reinforce_loss(*rows)).backward()
    assert_same_gradients(objective, plain)

"""Each piece of attention against its formula, written out cell by cell."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captioning.model.attention import readouts, scores
from captioning.model.attention.scores import SCORES, IntraAttention, ScaledDot, Sizes
from captioning.model.attention.windows import WINDOWS, LocalM, LocalP

FORMULAS = {
    "additive": lambda s, h, a, i: s.v @ torch.tanh(s.w.weight @ h + s.u.weight @ a + s.u.bias),
    "dot": lambda s, h, a, i: h @ a,
    "scaled-dot": lambda s, h, a, i: h @ a / math.sqrt(6),
    "general": lambda s, h, a, i: h @ (s.w.weight / 6) @ a,
    "cosine": lambda s, h, a, i: s.log_k.exp() * (h @ a) / h.norm() / a.norm(),
    "location": lambda s, h, a, i: s.w.weight[i] @ h,
}


@pytest.mark.parametrize("name", SCORES)
def test_score(name):
    score = SCORES[name](Sizes(query=6, value=6, inner=5, cells=4))
    query, values = torch.randn(2, 3, 6), torch.randn(2, 4, 6)
    expected = [
        FORMULAS[name](score, h, a, i)
        for b in range(2)
        for h in query[b]
        for i, a in enumerate(values[b])
    ]
    assert_close(score(query, score.keys(values)), torch.stack(expected).view(2, 3, 4))


@pytest.mark.parametrize("block", [1, 45, 130, 10**6])
def test_the_additive_score_is_its_formula(block, monkeypatch):
    monkeypatch.setattr(scores, "CPU_BLOCK", block)
    score = scores.Additive(Sizes(6, 6, 5, 4)).double()
    query, keys = (torch.randn(3, n, d).double().requires_grad_() for n, d in ((3, 6), (4, 5)))
    found, truth = (
        score(query, 20 * keys),
        (score.w(query)[:, :, None] + 20 * keys[:, None]).tanh() @ score.v,
    )
    assert_close(found, truth)
    assert_close(
        *(torch.autograd.grad(x.sin().sum(), (query, keys, score.v)) for x in (found, truth))
    )


def test_global_window_changes_nothing():
    assert WINDOWS["global"](4, 7, 7, 0.4)(torch.randn(1, 1, 4), torch.tensor([[3]])) == 0


def test_local_m_snakes_through_the_grid():
    window = LocalM(4, rows=7, columns=7, radius=0.2)
    centres = [(1, 1), (1, 3), (1, 5), (3, 5), (3, 3), (3, 1), (5, 1), (5, 3), (5, 5), (1, 1)]
    for t, (y, x) in enumerate(centres):
        expected = torch.zeros(7, 7)
        expected[y - 1 : y + 2, x - 1 : x + 2] = 1 / 9
        assert_close(
            window(torch.randn(1, 1, 4), torch.tensor([[t]])).softmax(-1).view(7, 7), expected
        )


def test_local_p_is_a_gaussian_whose_centre_learns():
    window, h = LocalP(4, rows=5, columns=5, radius=0.4), torch.randn(4)
    first, _, second, _ = window.predict
    y, x = 4 * torch.sigmoid(second(torch.tanh(first(h))))
    expected = [-((r - y) ** 2 + (c - x) ** 2) / (2 * 1.0**2) for r in range(5) for c in range(5)]
    found = window(h[None, None], 0)[0, 0]
    assert_close(found, torch.stack(expected))
    found.log_softmax(-1)[0].backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in window.parameters())


def test_intra_with_scaled_dot_is_a_transformer_layer():
    ours = IntraAttention(ScaledDot, width=8, heads=2, cells=5)
    theirs = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = ours.split.parameters()
    theirs.self_attn.out_proj = ours.merge
    theirs.linear1, _, theirs.linear2 = ours.feed_forward
    cells = torch.randn(3, 5, 8)
    assert_close(ours(cells), theirs(cells))


@pytest.mark.parametrize("name", SCORES)
def test_intra_mixes_the_cells_of_one_image_alone(name):
    layer, cells = IntraAttention(SCORES[name], 8, 2, 5), torch.randn(2, 5, 8)
    changed = cells.clone()
    changed[0, 4] += torch.randn(8)
    assert_close(layer(changed)[1], layer(cells)[1])
    assert not torch.allclose(layer(changed)[0, 0], layer(cells)[0, 0])


@pytest.mark.parametrize("name", readouts.READOUTS)
def test_a_pick_reads_what_its_weights_say(name):
    pick = readouts.find_readout(name)(torch.randn(2, 3, 4).log_softmax(-1), torch.zeros(2, 3))
    values = torch.randn(2, 4, 5)
    assert_close(pick.weights.sum(-1), torch.ones(2, 3))
    assert_close(pick.read(values), torch.einsum("bnl,bld->bnd", pick.weights, values))


@pytest.mark.parametrize("readout", [readouts.Sample(), readouts.StraightThrough(0.5)])
def test_samples_follow_the_distribution(readout):
    alpha = torch.tensor([0, 0.1, 0.6, 0, 0.3, 0])
    weights = readout(alpha.log().expand(1, 40_000, 6), torch.zeros(1, 40_000)).weights[0]
    assert_close(weights.mean(0), alpha, atol=0.01, rtol=0)
    assert weights[:, alpha == 0].sum() == 0
    assert_close(weights.amax(1), torch.ones(40_000))


def test_shared_draws_are_independent_within_a_row_and_alike_within_an_image():
    alpha = torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.2, 0.3], [0.1, 0.6, 0.3]])
    cells = readouts.draw_shared(alpha.log().repeat(20_000, 1, 1), 2)
    for row, chances in enumerate(alpha):
        pairs = (3 * cells[:, row, 0] + cells[:, row, 1]).bincount() / 20_000
        assert_close(pairs, chances.outer(chances).flatten(), atol=0.01, rtol=0)
    assert torch.equal(cells[:, 0], cells[:, 2])

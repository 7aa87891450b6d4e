import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.plain_weights import in_plain_names, plain_copy
from captioning.config.settings import DEFAULTS
from captioning.data.vocabulary import END, PAD, START, UNKNOWN
from captioning.model import DECODERS as CLASSES
from captioning.model import teacher_forcing
from captioning.model.attention import readouts
from captioning.model.attention.readouts import Expected, Sample
from captioning.model.attention.scores import SCORES
from captioning.model.attention.windows import WINDOWS
from captioning.model.decoder import Decoder, LstmState
from captioning.model.generate import sample_captions
from captioning.training.estimators import ESTIMATORS
from captioning.training.objective import Objective
from tests.support import (
    DECODERS,
    batch_of,
    gradient,
    search,
    small_batch,
    small_model,
    teacher_force,
)

expected, sample = Expected(), Sample()


@pytest.fixture(params=DECODERS, autouse=True)
def each_decoder(request, monkeypatch):
    monkeypatch.setitem(DEFAULTS, "decoder", request.param)


def test_loss_and_gradients_equal_the_plain_form():
    config, decoder = small_model()
    plain, (features, tokens) = plain_copy(decoder, config), small_batch()
    ours = Objective(decoder, config)(batch_of(features, tokens)).total / (tokens != PAD).sum()
    theirs = plain.loss(features.repeat_interleave(3, 0), tokens.flatten(0, 1))
    assert_close(ours, theirs)
    (ours + theirs).backward()
    assert_close(
        in_plain_names({name: p.grad for name, p in decoder.named_parameters()}),
        {name: p.grad for name, p in plain.named_parameters() if p.requires_grad},
    )


@pytest.mark.parametrize("beam", [1, 3])
def test_captions_equal_the_plain_form(beam):
    config, decoder = small_model(words=12, max_words=6)
    decoder.output.weight.data *= 8
    features = torch.rand(30, 4, 6, dtype=torch.float64) ** 4
    found = search(decoder, features, expected, beam, 6, config.length_penalty).tokens[:, 0]
    plain = plain_copy(decoder, config)
    assert [row[row != PAD].tolist() for row in found] == [
        plain.beam_search(x, beam) for x in features
    ]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("estimator", [None, *ESTIMATORS])
def test_huge_logits_give_finite_gradients(estimator, autocast):
    settings = {"estimator": estimator, "expected_share": 0.0} if estimator else {}
    settings["precision"] = "bf16" if autocast else "fp32"
    config, decoder = small_model(
        "hard" if estimator else "soft", doubly_stochastic=1.0, **settings
    )
    if estimator and ESTIMATORS[estimator].needs_votes and config.decoder == "xu":
        pytest.skip("it needs votes")
    shift = torch.tensor([100.0, -100, 100, -100])
    decoder.float().score.register_forward_hook(lambda module, inputs, logits: logits + shift)
    loss = Objective(decoder, config)(batch_of(*small_batch()))
    assert all(value.isfinite() for value in (loss.total, *loss.sums.values()))
    assert gradient(loss.total, decoder).isfinite().all()


@pytest.mark.parametrize("attention", ["soft", "hard"])
def test_padding_changes_no_term(attention):
    config, decoder = small_model(attention, doubly_stochastic=1.0)
    features, tokens = small_batch()
    losses = []
    for padded in (tokens, F.pad(tokens, (0, 20, 0, 2))):
        torch.manual_seed(1)
        losses.append(Objective(decoder, config)(batch_of(features, padded)))
    assert_close(*losses)


def test_a_duplicated_batch_changes_no_term_per_token():
    config, decoder = small_model(doubly_stochastic=1.0)
    objective, (features, tokens) = Objective(decoder, config), small_batch()
    once, twice = (
        objective(batch_of(features, tokens)),
        objective(batch_of(features.repeat(2, 1, 1), tokens.repeat(2, 1, 1))),
    )
    assert_close(twice.total, 2 * once.total)
    assert_close(twice.sums, {name: 2 * value for name, value in once.sums.items()})


def test_the_penalty_on_uniform_attention_has_its_closed_form():
    config, decoder = small_model("none", doubly_stochastic=1.0)
    sums = Objective(decoder, config)(batch_of(*small_batch())).sums
    assert sums["penalty"].item() == pytest.approx(
        sum(4 * (1 - n / 4) ** 2 for n in (3, 5, 2, 4, 2, 4))
    )


@pytest.mark.parametrize("score", SCORES)
def test_the_map_follows_the_hidden_state(score):
    _, decoder = small_model(score=score)
    memory = decoder.prepare(small_batch()[0])
    state, word = decoder.start(memory, 1), torch.full((3, 1), START)
    other = LstmState(torch.randn_like(state.hidden), state.cell_state)
    maps = [
        decoder.step(memory, s, word, torch.zeros(3, 1), expected)[2].weights
        for s in (state, other)
    ]
    assert (maps[0] - maps[1]).abs().max() > 1e-3


@pytest.mark.parametrize("attention", ["soft", "hard"])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("score", SCORES)
def test_every_parameter_gets_a_gradient(score, window, attention):
    config, decoder = small_model(
        attention, side=5, score=score, window=window, intra=True, intra_score=score
    )
    Objective(decoder, config)(batch_of(*small_batch(side=5))).total.backward()
    for name, parameter in decoder.named_parameters():
        assert "bias_hh" in name or (parameter.grad.isfinite().all() and parameter.grad.any()), name


@pytest.mark.parametrize("forward", [None, Decoder.forward])
def test_copies_of_a_caption_share_their_dropout(forward):
    _, decoder = small_model(dropout=0.5, cell_dropout=0.5)
    if forward:
        decoder.forward = forward.__get__(decoder)
    features, tokens = small_batch()
    first, second = (decoder(features, tokens, expected, samples=2) for _ in range(2))
    assert_close(first.log_prob[:, 0::2], first.log_prob[:, 1::2])
    assert not torch.allclose(first.log_prob, second.log_prob)


def test_the_controls_ignore_the_words():
    _, decoder = small_model("random")
    tokens = torch.tensor([4, 5, END]).expand(1, 4000, 3)
    trace = teacher_force(decoder, small_batch()[0][:1], tokens, sample)
    assert_close(trace.log_alpha.exp(), torch.full_like(trace.log_alpha, 0.25))
    assert_close(trace.weights.mean(1), torch.full((1, 3, 4), 0.25).double(), atol=0.03, rtol=0)


def test_the_word_loop_never_reads_a_value_from_the_device():
    """A meta tensor has no values, so anything that would wait for a GPU raises here."""
    config, decoder = small_model("hard", window="local-p", dropout=0.1)
    features, tokens = small_batch()
    loss = Objective(decoder.to("meta"), config)(batch_of(features.to("meta"), tokens))
    assert gradient(loss.total, decoder).is_meta


@pytest.mark.parametrize("score", SCORES)
def test_no_score_starts_saturated(score):
    _, decoder = small_model(score=score, hidden_size=256, side=7)
    trace = teacher_force(decoder, *small_batch(side=7), expected)
    entropy = -(trace.log_alpha.exp() * trace.log_alpha).sum(-1)
    assert entropy[trace.mask].mean() > 0.8 * math.log(49)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("settings", [{}, {"project_cells": False}, {"intra": True}], ids=str)
def test_saliency_is_the_slope_by_the_features(settings, training):
    _, decoder = small_model(**settings)
    features, tokens = small_batch()
    assert torch.autograd.gradcheck(
        lambda x: teacher_force(decoder.train(training), x, tokens, expected).log_prob.sum(),
        (features + 0.1).requires_grad_(),
        fast_mode=True,
    )


def test_going_back_twice_gives_the_same_gradient():
    _, decoder = small_model()
    features, tokens = small_batch()
    truth = gradient(teacher_force(decoder, features, tokens, expected).log_prob.sum(), decoder)
    total = teacher_force(decoder, features.requires_grad_(), tokens, expected).log_prob.sum()
    for wanted in (features, decoder.embedding.weight, next(decoder.lstm.parameters())):
        torch.autograd.grad(total, wanted, retain_graph=True)
    assert_close(gradient(total, decoder), truth)


@pytest.mark.parametrize("attention", ["soft", "hard"])
def test_bf16_gives_nearly_the_gradient_of_fp32(attention, monkeypatch):
    """Both passes read the same cells, which differ between a caption's two samples."""

    def fixed_cells(log_alpha, count):
        images, samples = torch.arange(len(log_alpha)), torch.arange(log_alpha.shape[1])
        return ((images[:, None] + 4 * samples) % 9)[..., None]

    monkeypatch.setattr(readouts, "draw", fixed_cells)
    config, decoder = small_model(attention, estimator="leave-one-out", side=3)
    decoder.float().score.v.data *= 3
    batch = batch_of(*small_batch(side=3))
    low, full = (Objective(decoder, replace(config, precision=x))(batch) for x in ("bf16", "fp32"))
    assert all(value.dtype == torch.float32 for value in low.sums.values())
    low, full = gradient(low.total, decoder), gradient(full.total, decoder)
    assert 0 < (low - full).norm() < 0.03 * full.norm()


@pytest.mark.parametrize("readout", [expected, sample])
def test_hidden_is_the_state_from_which_each_word_attends(readout):
    _, decoder = small_model(project_word=False)  # so that the query is the state itself
    features, tokens = small_batch()
    trace = decoder(features, tokens, readout)
    logits = decoder.score(trace.hidden.flatten(1, 2), decoder.prepare(features).keys)
    log_alpha = logits.log_softmax(-1).unflatten(1, tokens.shape[1:])
    assert trace.hidden.shape == (3, 3, 5, 8) and not trace.hidden[~trace.mask].any()
    assert_close(log_alpha[trace.mask], trace.log_alpha[trace.mask])


def test_a_read_out_is_told_each_words_position():
    class ByPosition(readouts.Readout):
        def __call__(self, log_alpha, position):
            return readouts.Pick.one_cell(position % 4, log_alpha)

    _, decoder = small_model()
    trace = teacher_force(decoder, *small_batch(), ByPosition())
    cells = (torch.arange(5) % 4).expand(3, 3, 5)
    assert_close(trace.weights.argmax(-1), cells * trace.mask)
    assert_close(trace.log_pick, trace.log_alpha.gather(-1, cells[..., None])[..., 0])


def test_sampled_captions_follow_the_model_and_replay():
    _, decoder = small_model(words=6)
    decoder.output.bias.data[[PAD, START, UNKNOWN]] = -50
    features = small_batch()[0][:1]
    drawn = sample_captions(decoder, features, expected, 6000, 2)
    assert_close(drawn, teacher_force(decoder, features, drawn.tokens, expected))
    captions, counts = drawn.tokens[0].unique(dim=0, return_counts=True)
    chances = teacher_force(decoder, features, captions[None], expected).log_prob.sum(-1)[0].exp()
    assert len(captions) == 1 + 2 + 4 + 8  # from no word to three
    assert_close(counts.double() / 6000, chances, atol=0.025, rtol=0)


@pytest.mark.parametrize("sentinel", [False, True])
def test_the_fast_path_equals_the_loop_over_step(sentinel, monkeypatch):
    monkeypatch.setattr(teacher_forcing, "IMAGES", 1)
    monkeypatch.setattr(teacher_forcing, "ROWS", 3)
    _, decoder = small_model(sentinel=sentinel, window="local-m", side=3)
    features, tokens = small_batch(side=3)
    memory = decoder.prepare(features)
    loop = decoder.step, memory, decoder.start(memory, 3), tokens, expected
    found, truth = decoder(features, tokens), teacher_forcing.teacher_force(*loop)
    assert_close(found, truth)
    assert_close(*(gradient(trace.log_prob.sum(), decoder) for trace in (found, truth)))


@pytest.mark.parametrize("attention", ["soft", "hard"])
def test_overriding_step_changes_training(attention, monkeypatch):
    class Indifferent(CLASSES[DEFAULTS["decoder"]]):
        def step(self, *arguments):
            state, logits, attention = super().step(*arguments)
            return state, 0 * logits, attention

    monkeypatch.setitem(CLASSES, "mine", Indifferent)
    config, decoder = small_model(attention, decoder="mine")
    batch = batch_of(*small_batch())
    nll = Objective(decoder, config)(batch).sums["nll"] / batch.token_count
    assert nll.item() == pytest.approx(math.log(9))


@pytest.mark.parametrize("use", ["soft", "hard", "search", "sampling"])
def test_every_layers_hook_fires(use):
    config, decoder = small_model("hard" if use == "hard" else "soft", sentinel=True, intra=True)
    layers, calls = dict(decoder.named_modules()), Counter()
    del layers[""]
    for name, layer in layers.items():
        layer.register_forward_hook(lambda *_, name=name: calls.update([name]))
    features, tokens = small_batch()
    if use == "search":
        search(decoder, features, expected, 2, 3, 0.5)
    elif use == "sampling":
        sample_captions(decoder, features, expected, 2, 3)
    else:
        Objective(decoder, config)(batch_of(features, tokens))
    assert calls.keys() == layers.keys()


def test_a_hook_that_transforms_the_lstms_output_gets_the_true_gradient():
    def squashed(module, inputs, output):
        first, second = output
        return (3 * first).sin(), second

    _, decoder = small_model()
    decoder.lstm.register_forward_hook(squashed)
    name = next(name for name, _ in decoder.named_parameters() if "weight_hh" in name)
    batch = small_batch()
    assert torch.autograd.gradcheck(
        lambda x: torch.func.functional_call(decoder, {name: x}, batch).log_prob.sum(),
        decoder.get_parameter(name).detach().requires_grad_(),
        fast_mode=True,
    )


@pytest.mark.parametrize("readout", [expected, sample])
def test_a_word_that_looks_nowhere_owes_nothing_to_the_cells(readout):
    _, decoder = small_model(sentinel=True)
    decoder.initial.weight.data.zero_()  # or the first state would see the picture
    (features, tokens), other = small_batch(), small_batch()[0]
    assert not torch.allclose(decoder(features, tokens).log_prob, decoder(other, tokens).log_prob)
    decoder.sentinel.score[-1].bias.data.fill_(500)
    first, second = (decoder(x, tokens, readout) for x in (features, other))
    assert_close(first.log_prob, second.log_prob)
    assert_close(first.weights[..., -1], first.mask.double())


def test_focus_sharpens_the_attention():
    entropies = []
    for focus in (0.0, 5.0):
        torch.manual_seed(0)
        config, decoder = small_model(focus=focus)
        objective, batch = Objective(decoder, config), batch_of(*small_batch())
        objective(batch).total.backward()
        torch.optim.SGD(decoder.score.parameters(), 0.05).step()
        entropies.append(objective(batch).sums["entropy"])
    assert entropies[1] < entropies[0]

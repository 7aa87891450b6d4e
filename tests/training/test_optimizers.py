"""Updates and schedules, against closed forms and torch's own Muon."""

import pytest
import torch

import captioning
from captioning.training import final_evaluation, loop
from captioning.training.optimizers import Muon, build_optimizer, learning_rate, orthogonalised
from tests.support import small_model


def test_rmsprop_divides_by_the_gradients_size_and_decays_apart_from_it():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    optimizer = build_optimizer(
        layer, small_model(optimizer="rmsprop", lr=0.1, weight_decay=0.5)[0]
    )
    for gradient in (3.0, -3.0):  # momentum would all but cancel the second step
        layer.weight.grad = torch.full((1, 1), gradient)
        optimizer.step()
    assert layer.weight.item() == pytest.approx((0.95 - 0.1) * 0.95 + 0.1)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_only_matrices_decay(optimizer):
    settings, decoder = small_model(
        score="cosine", intra=True, optimizer=optimizer, lr=0.1, weight_decay=1
    )
    before = {name: p.detach().clone() for name, p in decoder.named_parameters()}
    for parameter in decoder.parameters():
        parameter.grad = torch.zeros_like(parameter)
    build_optimizer(decoder, settings).step()
    for name, parameter in decoder.named_parameters():
        spared = "bias" in name or name.endswith(("norm.weight", "log_k"))
        torch.testing.assert_close(parameter, before[name] * (1 if spared else 0.9), msg=name)


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (24, 24)])
@pytest.mark.parametrize("smallest", [1e-2, 1e-6])
def test_orthogonalising_applies_the_polynomial_to_each_singular_value(shape, smallest):
    u, _, vh = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    values = smallest ** torch.linspace(0, 1, 24, dtype=torch.float64)
    found = orthogonalised(((u * values) @ vh).float()[None], torch.float32)[0]
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(found, ((u * values) @ vh).float(), atol=0.02, rtol=0)


@pytest.mark.parametrize("power", [0, 0.5, 1, 2, 6])
def test_orthogonalising_in_bf16_stays_bounded_and_treats_each_matrix_alone(power):
    u, _, vh = torch.linalg.svd(torch.randn(3, 128, 256), full_matrices=False)
    matrices = (
        (u * torch.arange(1.0, 129) ** -power) @ vh * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    )
    found, exact = (orthogonalised(matrices, x) for x in (torch.bfloat16, torch.float64))
    assert torch.linalg.matrix_norm(found, 2).max() < 1.3  # the polynomial's own peak is 1.2
    along, truth = ((u.mT @ x @ vh.mT).diagonal(dim1=1, dim2=2) for x in (found, exact))
    assert (along - truth)[:, 1:].abs().mean() < 0.05
    torch.testing.assert_close(orthogonalised(matrices[1:2], torch.float64), exact[1:2])


def test_muon_moves_a_matrix_as_torchs_does_and_the_rest_as_adamw():
    start = torch.randn(12, 30), torch.randn(5)
    ours, theirs = ([x.clone().requires_grad_() for x in start] for _ in range(2))
    ratio = Muon.SIZE / 0.2  # torch aims at a root mean square of 0.2
    optimizers = [
        Muon([{"params": ours[1:]}, {"params": ours[:1]}], 0.1, weight_decay=0.3),
        torch.optim.Muon(theirs[:1], 0.1 * ratio, 0.3 / ratio, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.1, weight_decay=0.3),
    ]
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            b.grad = torch.randn_like(b)
            a.grad = b.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[0], theirs[0], atol=0.01, rtol=0)  # torch's is in bf16
    torch.testing.assert_close(ours[1], theirs[1])


@pytest.mark.parametrize("words", [9, 32, 8])  # as many as the rows of other matrices
def test_muon_leaves_the_word_tables_to_adamw(words):
    settings, decoder = small_model(words=words, optimizer="muon")
    names = {p: name for name, p in decoder.named_parameters()}
    own = {names[p] for p in build_optimizer(decoder, settings).param_groups[-1]["params"]}
    assert {"lstm.weight_hh_l0", "cells.project.weight"} <= own
    assert not own & {"embedding.weight", "output.weight", "cells.place.weight"}


def test_the_linear_schedule_rises_holds_and_falls():
    settings = small_model(schedule="linear", lr=6)[0]
    rates = [learning_rate(settings, step, 100) for step in (0, 2, 30, 65, 99)]
    assert rates == pytest.approx([2, 6, 6, 3, 6 / 70])


def test_a_stopped_muon_run_ends_with_the_same_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    line = tiny | {"optimizer": "muon"}
    captioning.train(captioning.Config("hard", **line, out=tmp_path / "unbroken"))

    def stopping(settings, step, steps):
        if step == 12:
            raise KeyboardInterrupt
        return learning_rate(settings, step, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "learning_rate", stopping)
        captioning.train(captioning.Config("hard", **line, out=tmp_path / "stopped"))
    captioning.resume(tmp_path / "stopped")
    first, second = (captioning.load(tmp_path / n).decoder for n in ("unbroken", "stopped"))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)

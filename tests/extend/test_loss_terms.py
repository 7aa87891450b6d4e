import signal
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import captioning
from captioning import CaptioningError, Config, extend
from captioning.cli.train import config_from
from captioning.runs.formats import read_tensors
from captioning.training import loop, loss_terms
from captioning.training.objective import Objective
from examples.box_supervision.box_supervision import BoxSupervision
from tests.extend import parts
from tests.support import batch_of, picture, rows, small_batch, small_model

BOXES = "examples.box_supervision.box_supervision:BoxSupervision"


@pytest.mark.parametrize(
    "settings", [{}, {"attention": "hard", "estimator": "leave-one-out", "samples": 3}], ids=str
)
def test_terms_add_their_closed_form_once_for_each_caption(settings):
    """Under uniform attention over four cells, the largest weight is 1/4, or 1 for one cell."""
    terms = [f"tests.extend.parts:Peaked(weight={weight})" for weight in (2, 4)]
    losses = []
    for loss in ((), terms):
        torch.manual_seed(0)
        config, decoder = small_model(**settings, loss=loss, doubly_stochastic=len(loss))
        decoder.score.v.data.zero_()
        losses.append(Objective(decoder, config)(batch := batch_of(*small_batch())))
    gap = (0 if settings else 0.75) * batch.token_count
    penalty = sum(4 * (1 - n / 4) ** 2 for n in (3, 5, 2, 4, 2, 4))
    without, added = losses
    assert [added.sums[name].item() for name in ("Peaked", "Peaked-2")] == [2 * gap, 4 * gap]
    assert (added.total - without.total).item() == pytest.approx(6 * gap + 2 * penalty)
    assert_close(added.sums["loss"] - without.sums["loss"], added.total - without.total)


@pytest.mark.parametrize(
    "term",
    [
        *(loss_terms.Focus, loss_terms.EntropyReward, parts.Probe),
        *("tests.extend.parts:Peaked(weight=0.3)", BOXES),
    ],
)
def test_good_terms_pass_the_checks(term):
    assert "sum, with hard attention" in extend.check(term)


@pytest.mark.parametrize(
    ("term", "failure"),
    [
        (parts.Unsummed, "value"),
        (parts.Unmasked, "padding"),
        (parts.Averaged, "sum"),
        (parts.Rooted, "gradients"),
    ],
)
def test_a_wrong_term_fails_the_right_check(term, failure):
    with pytest.raises(CaptioningError, match=f"{term.__name__} fails the check of {failure}"):
        extend.check(term)


def test_a_wrong_term_stops_a_run_and_the_mended_one_can_use_its_folder(cli, quick, here):
    refused = cli("train", "soft", **quick, loss="mine:Averaged", out="run")
    assert refused.code == 1 and "trace.mask.sum()" in refused.err
    Path("mine.py").write_text(Path("mine.py").read_text().replace("mask].mean()", "mask].sum()"))
    assert cli("train", "soft", **quick, loss="mine:Averaged", out="run").code == 0


def test_a_term_without_a_gradient_is_pointed_out(cli, quick, here):
    class_line = "\n\nclass Idle(Peaked):\n    def forward(self, trace, batch):\n"
    with Path("mine.py").open("a") as file:
        file.write(class_line + "        return trace.weights.detach().sum()\n")
    assert "Idle has no gradient" in cli("train", "soft", **quick, loss="mine:Idle", out="run").err


def test_no_term_is_dropped_when_the_flag_is_repeated():
    config = config_from(["--loss", "a:A", "a:B(x=1)", "--loss=a:C", "--seed", "1"])
    assert config.loss == ("a:A", "a:B(x=1)", "a:C") and config.seed == 1


@pytest.mark.parametrize("line", ["soft", "hard", "hard --estimator learned-baseline --decoder xu"])
def test_a_terms_state_is_trained_logged_and_resumed(cli, quick, toy, here, monkeypatch, line):
    def stopping(settings, step, steps, rate=loop.learning_rate):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        return rate(settings, step, steps)

    def train(out):
        settings = quick | {"epochs": 3, "optimizer": "muon"}
        return cli("train", *line.split(), **settings, loss="mine:Probe", out=out)

    assert train("unbroken").code == 0
    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", stopping)
        assert train("broken").code == 130
    assert "--trust" in cli("resume", "broken").err
    assert cli("resume", "broken", "--trust").code == 0

    first, second = (
        read_tensors(here / x / "last.safetensors", "checkpoint")[0] for x in ("broken", "unbroken")
    )
    assert_close(first, second, rtol=0, atol=0)
    assert first["objective.terms.Probe.calls"] == 6
    values = [row["Probe"] for row in rows(here / "broken") if "Probe" in row]
    assert values[-1] < 0.8 * values[0]
    assert captioning.load("broken").caption(toy / "scenes" / "0039.png").words  # with no trust


def test_the_box_target_is_the_overlap_with_each_cell():
    term = BoxSupervision(None)
    term.cells = torch.tensor([[0, 0, 0.5, 1], [0.5, 0, 1, 1]])
    assert_close(term.target(torch.tensor([[0.2, 0, 0.6, 0.5]])), torch.tensor([0.75, 0.25]))


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_boxes_raise_the_attentions_mass_in_the_box(tiny, here, kind):
    def grounding(name, loss):
        line = tiny | {"epochs": 6, "hidden_size": 32, "image_size": 160}
        summary = captioning.train(Config(kind, **line, loss=loss, patience=9, out=name))
        return summary["test"]["grounding"]["references"]

    plain, supervised = grounding("plain", ()), grounding("boxes", f"{BOXES}(weight=2.0)")
    assert supervised["mass"] > 1.3 * max(plain["mass"], plain["uniform"])


def test_boxes_are_asked_for_where_the_data_has_none(tiny, tmp_path):
    for n in range(12):
        picture(tmp_path / f"{n}.jpg", n)
        (tmp_path / f"{n}.txt").write_text(f"a dog number {n}")
    with pytest.raises(CaptioningError, match="has no boxes for its training images"):
        captioning.prepare(Config(**tiny | {"data": tmp_path}, loss=BOXES))

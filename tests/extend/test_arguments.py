"""Plug-ins written as module:Name(key=value)."""

import re
from pathlib import Path

import pytest
from torch.testing import assert_close

import captioning
from captioning import CaptioningError, Config
from captioning.model.attention.readouts import Marginal, find_readout
from captioning.runs.models import read_model
from captioning.system import plugins
from tests.support import small_batch, small_model

PARTS = "tests.extend.parts"


def test_the_arguments_reach_the_constructor():
    _, decoder = small_model(score=f"{PARTS}:Scaled(scale=3)")
    features, tokens = small_batch()
    tripled = decoder(features, tokens)
    decoder.score.scale = 1
    tempered = decoder(features, tokens, find_readout(f"{PARTS}:Tempered(power=3)"))
    assert_close(tripled.weights, tempered.weights)


def test_one_plug_in_has_one_spelling():
    first = Config(loss="a:B( y = [1,'=,)'], x=-2 )", score="a:S()")
    assert first == Config(loss=['a:B(x=-2, y=[1, "=,)"])'], score="a:S")
    assert plugins.parse("", first.loss[0]).arguments == {"x": -2, "y": [1, "=,)"]}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Scaled(scael=2)", "argument 'scael'. Its own arguments are: scale=1.0"),
        ("Distance(scale=2)", "It has no arguments"),
        ("Scaled(2)", "must name each argument"),
        ("Scaled(scale=1, scale=2)", "only once"),
        ("Scaled(scale=2", "cannot be read"),
        ("Scaled(scale=2)()", "text after its arguments"),
        ("Scaled(scale=big)", "scale is not a Python literal"),
        ("Scaled(scale=open('ran', 'w'))", "scale is not a Python literal"),
        ("Scaled(scale='big')", "Check the values of its arguments"),
    ],
)
def test_a_wrong_argument_is_named(cli, quick, here, name, message):
    outcome = cli("train", **quick, score=f"mine:{name}", out="run")
    assert outcome.code == 1 and message in outcome.err
    assert not Path("ran").exists() and not Path("run").exists()


def test_a_missing_argument_is_named():
    with pytest.raises(CaptioningError, match=re.escape("missing a required argument: 'power'")):
        find_readout(f"{PARTS}:Tempered")


def test_each_value_of_a_sweep_has_a_run_that_remembers_it(cli, quick, here):
    for scale in (0.5, -0.5):
        assert cli("train", **quick, score=f"mine:Scaled(scale={scale})").code == 0
    runs = list(Path("runs").iterdir())
    assert {captioning.load(run, trust=True).decoder.score.scale for run in runs} == {0.5, -0.5}
    with pytest.raises(CaptioningError, match=re.escape("It calls mine:Scaled(scale=")):
        captioning.load(runs[0])
    assert "--trust" in cli("train", config=runs[0]).err


def test_a_model_file_keeps_no_path_from_a_terms_arguments(quick, here):
    with Path("mine.py").open("a") as file:
        file.write("\n\nclass Read(Peaked):\n    def __init__(self, settings, file):\n")
        file.write("        super().__init__(settings)\n")
    captioning.train(Config(**quick, loss="mine:Read(file='/home/me/gaze.csv')", out="run"))
    assert read_model("run")[0].loss == ("mine:Read(file='.../gaze.csv')",)


def test_a_votes_decoder_with_its_own_step_refuses_the_marginal(cli, quick, toy, here):
    _, decoder = small_model("hard", decoder=f"{PARTS}:Shifted")
    with pytest.raises(CaptioningError, match="Shifted does not give"):
        decoder(*small_batch(), Marginal())
    assert cli("train", "hard", **quick, decoder="mine:Shifted", readout="marginal").code == 1
    assert cli("train", "hard", **quick, decoder="mine:Shifted", out="run").code == 0
    refused = cli("caption", "run", toy / "scenes" / "0039.png", "--trust", readout="marginal")
    assert refused.code == 1 and "marginal" in refused.err

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import captioning
from captioning import CaptioningError, extend
from captioning.model.attention.readouts import READOUTS
from captioning.model.attention.scores import SCORES
from captioning.model.attention.windows import WINDOWS
from captioning.training import loop
from captioning.training.estimators import ESTIMATORS
from tests.extend import parts
from tests.support import EXAMPLES, flags
from tests.wheels import ROOT, installed_from_wheels

GOOD = [parts.Distance, parts.TopDown, parts.Sharper, parts.Learnt, parts.Strips, parts.squares]
GOOD += [extend.Xu, extend.Votes, *EXAMPLES]


@pytest.mark.parametrize(
    "part", [*SCORES.values(), *WINDOWS.values(), *READOUTS.values(), *ESTIMATORS.values(), *GOOD]
)
def test_the_family_and_good_plug_ins_pass_the_checks(part):
    assert extend.check(part)


@pytest.mark.parametrize(
    ("part", "failure"),
    [
        (parts.Transposed, "shapes"),
        (parts.Unnormalised, "shapes.*sum is not 1"),
        (parts.HalfDetached, "gradients"),
        (parts.Gossiping, "neighbours"),
        (parts.Counting, "neighbours"),
        (parts.Flat, "step.*state has a tensor"),
        (parts.Forgetful, "neighbours|beam"),
        (parts.Mislabelled, "encoding.*signed"),
    ],
)
def test_a_wrong_plug_in_fails_the_right_check(part, failure):
    with pytest.raises(CaptioningError, match=f"{part.__name__} fails the check of ({failure})"):
        extend.check(part)


@pytest.mark.parametrize(
    "settings",
    [
        {"score": "mine:Distance", "intra": True, "intra_score": "mine:Distance"},
        {"window": "mine:TopDown"},
        {"readout": "mine:Sharper"},
        {"decoder": "mine:Xu", "sentinel": True},
        {"encoder": "mine:squares", "encoder_weights": None},
        {"encoder": "mine:Strips", "encoder_weights": None, "image_size": 32, "window": "local-p"},
    ],
    ids=str,
)
def test_a_model_imports_its_plug_in_only_on_trust(cli, tiny, toy, here, settings):
    given = {k: v for k, v in (tiny | {"epochs": 1} | settings).items() if v is not None}
    trained = cli("train", "soft", **given, out="run")
    assert trained.code == 0 and "--trust" in trained.out, trained.err
    del sys.modules["mine"]
    photo = toy / "scenes" / "0039.png"
    for command in (["caption", "run", photo], ["evaluate", "run"], ["train", "--init", "run"]):
        refused = cli(*command)
        assert refused.code == 1 and "module 'mine'" in refused.err and "--trust" in refused.err
    assert cli("report", "run").code == 0 and "mine" not in sys.modules
    tested = json.loads(Path("run/eval/test-predictions.json").read_text())[0]["caption"]
    assert cli("caption", "run", photo, "--trust", "--json").json["caption"] == tested


def test_an_estimator_is_needed_to_resume_and_not_to_caption(cli, tiny, toy, here, monkeypatch):
    def signalling(settings, step, steps, rate=loop.learning_rate):
        if step == 12:
            signal.raise_signal(signal.SIGINT)
        return rate(settings, step, steps)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", signalling)
        assert (
            "resume run --trust"
            in cli("train", "hard", **tiny, estimator="mine:Learnt", out="run").err
        )
    del sys.modules["mine"]
    assert captioning.load("run").caption(toy / "scenes" / "0039.png").words
    assert "module 'mine'" in cli("resume", "run").err and "mine" not in sys.modules
    assert cli("resume", "run", "--trust").code == 0


def test_a_run_checks_its_plug_ins_first(cli, tiny, here):
    refused = cli("train", "soft", **tiny, decoder="mine:Flat", out="run")
    assert refused.code == 1 and "Flat fails the check" in refused.err and not Path("run").exists()
    for score, fault in (("Gossiping", "neighbours"), ("HalfDetached", "surrogate_gradient")):
        refused = cli("train", "soft", **tiny, score=f"mine:{score}", out="run")
        assert refused.code == 1 and fault in refused.err and not Path("run").exists()
    assert cli("train", "soft", **tiny | {"epochs": 1}, score="mine:Surrogate", out="run").code == 0


def test_editing_an_encoder_leaves_its_cached_features_behind(cli, tiny, here):
    given = {k: v for k, v in tiny.items() if k != "encoder_weights"} | {"encoder": "mine:squares"}
    outcomes = []
    for number, edit in enumerate(["", "", "# changed\n"]):
        Path("mine.py").write_text(Path("mine.py").read_text() + edit)
        outcomes.append(cli("train", "soft", **given | {"epochs": 1}, cache="c", out=number))
    assert ["Encoding 46" in outcome.err for outcome in outcomes] == [True, False, True]


@pytest.mark.slow
def test_the_outside_examples_from_wheels(tiny, toy, tmp_path):
    """The wheels are built and installed, and the checkout is out of reach."""
    environment = installed_from_wheels(
        tmp_path, *(x.parent for x in ROOT.glob("examples/*/*.toml"))
    )
    script = f"""
import pathlib, signal, captioning, captioning.extend
from captioning.cli import main
from captioning.training import loop
assert "site" in pathlib.Path(captioning.__file__).parts
assert "beam against replay, under xu" in captioning.extend.check("sparse_attention:Sparsemax")

line = ["compare", *{flags(tiny)}, "--arms", "sparse=soft --readout sparse_attention:Sparsemax"]
rate = loop.learning_rate
loop.learning_rate = lambda s, step, n: step == 3 and signal.raise_signal(2) or rate(s, step, n)
assert main(line) == 130
loop.learning_rate = rate
(run,) = pathlib.Path("runs").glob("*Sparsemax*")
assert main(["resume", str(run), "--trust"]) == 0
assert main([*line, "soft"]) == 0
result = captioning.load(run, trust=True).caption({str(toy / "scenes" / "0001.png")!r})
assert (result.attention == 0).any() and (result.distribution > 0).all()

captioning.training.final_evaluation.OVERLAYS = 0
for kind, name, more in (
    ("hard", "coverage_decoder:Coverage", ["--reward=cider", "--reward-epochs=1"]),
    ("hard", "multi_head_decoder:MultiHead", ["--sentinel"]),
    ("soft", "transformer_decoder:Transformer", []),
):
    run = name.partition("_")[0]
    line = ["train", kind, *{flags(tiny)}, "--decoder", name, "--out", run, *more]
    loop.learning_rate = lambda s, step, n: step == 3 and signal.raise_signal(2) or rate(s, step, n)
    assert main(line) == 130
    loop.learning_rate = rate
    assert main(["resume", run]) == 1 and main(["resume", run, "--trust"]) == 0
    losses = [row["nll"] for row in captioning.runs.folder.Run.open(run).metrics() if "nll" in row]
    assert losses[2] < losses[0]
    assert main(["export", run, run + "-shared"]) == 0
    weights, photo = {tiny["encoder_weights"]!r}, result.image
    model = captioning.load(run + "-shared", trust=True, encoder_weights=weights)
    own = model.caption(photo, region="0,0,1,0.3")
    forced = model.explain(photo, own.text, region="0,0,1,0.3")
    assert abs(own.attention - forced.attention).max() < 1e-4 and not own.attention[:, 1:].any()
"""
    (folder := tmp_path / "empty").mkdir()
    subprocess.run([sys.executable, "-c", script], check=True, cwd=folder, env=environment)
    assert ">sparse</td>" in (folder / "runs" / "toy-compare.html").read_text("utf-8")


def test_the_public_names():
    released = "Backbone Estimate Estimator Pick Readout Reinforce Score Sizes Window check"
    added = "Batch Expected Forcing LossTerm Sample Trace"
    names = sorted(f"{released} AttentionOutput Decoder Memory Votes Xu {added}".split())
    assert [getattr(extend, name).__name__ for name in extend.__all__] == names

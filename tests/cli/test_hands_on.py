"""Prefixes, regions, explanations and figures."""

from xml.etree import ElementTree

import numpy as np
import pypdf
import pytest
from PIL import Image

import captioning


@pytest.fixture
def photo(toy):
    return toy / "scenes" / "0040.png"


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_explaining_a_models_own_caption_gives_it_back(runs, photo, kind):
    model = captioning.load(runs / kind)
    own = model.caption(photo, region=(0, 0.3, 1, 1))
    led = model.explain(photo, own.text.upper() + ".", region=(0, 0.3, 1, 1))
    assert led.words == own.words and not led.unknown
    for name in ("word_log_probs", "attention", "distribution", "posterior"):
        np.testing.assert_allclose(getattr(led, name), getattr(own, name), atol=1e-5)
    assert not own.attention[:, 0].any() and not own.posterior[:, 0].any()
    assert [len(rivals) for rivals in led.alternatives] == [5] * len(own.words)


def test_an_unknown_word_is_kept_and_named(cli, runs, photo):
    outcome = cli("caption", runs / "soft", photo, "--json", "--details", prefix="A zebra")
    line = outcome.json
    assert line["words"][:2] == ["a", "zebra"] and line["unknown"] == ["zebra"]
    assert "<unk>: zebra" in outcome.err
    assert np.shape(line["attention"]) == (len(line["word_log_probs"]), 3, 3)
    told = cli("explain", runs / "soft", photo, line["caption"], "--json").json
    assert told.keys() == line.keys()
    assert told["word_log_probs"] == pytest.approx(line["word_log_probs"], abs=1e-5)
    assert "zebra (unknown)" in cli("explain", runs / "soft", photo, "a zebra").out
    drawing = captioning.load(runs / "soft").explain(photo, "a zebra").drawing()
    assert "Forced: “a zebra”. Unknown to the model: zebra." in drawing.legend


def test_the_marginal_and_its_posterior_equal_a_sum_over_every_cell(cli, runs, photo, tmp_path):
    line = cli("caption", runs / "hard", photo, "--json", "--details", readout="marginal").json
    model, text = captioning.load(runs / "hard"), line["caption"]
    alpha = np.reshape(line["distribution"], (-1, 9))
    each_cell = np.eye(9).reshape(9, 1, 3, 3).repeat(len(alpha), 1)
    given = [model.explain(photo, text, attention=maps).word_log_probs for maps in each_cell]
    joint = alpha * np.exp(given).T
    told = cli("explain", runs / "hard", photo, text, "--json", readout="marginal").json
    for found in (line, told):
        assert np.exp(found["word_log_probs"]) == pytest.approx(joint.sum(1), rel=1e-4)
        assert np.reshape(found["attention"], (-1, 9)) == pytest.approx(alpha, abs=1e-5)
        posterior = np.reshape(found["posterior"], (-1, 9))
        assert posterior == pytest.approx(joint / joint.sum(1, keepdims=True), abs=1e-5)
    table = cli("explain", runs / "hard", photo, text, readout="marginal").out.splitlines()
    row, column = divmod(joint[0].argmax(), 3)
    under_heading = table[1][table[0].index("posterior") :]
    assert under_heading.startswith(f"row {row + 1}, column {column + 1}")
    assert "for hard attention" in cli("caption", runs / "soft", photo, readout="marginal").err


def test_a_steered_marginal_is_drawn_as_a_blend(runs, photo):
    model = captioning.load(runs / "hard")
    blend, cell = (
        model.caption(photo, region=(0, 0, 1, 0.3), readout=name).drawing()
        for name in ("marginal", "argmax")
    )
    assert "Colour" in blend.legend and "Outline" in cell.legend


def test_a_long_text_has_every_map_up_to_the_limit(runs, photo):
    model = captioning.load(runs / "hard")
    assert len(model.explain(photo, "a red star " * 12).attention) == 36
    for text, message in (("a " * 201, "limit of 200 words"), ("?!", "has no words")):
        with pytest.raises(captioning.CaptioningError, match=message):
            model.explain(photo, text)


def test_figures_have_real_text_and_the_chosen_words(cli, runs, photo, tmp_path):
    line = ["figure", runs / "soft", runs / "hard", "--photo", photo, "--text", "a red $x$ star"]
    for kind in ("svg", "pdf", "png"):
        assert cli(*line, "--words", "Star", "x", out=tmp_path / f"a.{kind}").code == 0
    texts = [x.text for x in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")]
    assert texts.count("star") == texts.count("x") == 2 and "red" not in texts
    assert {"soft: a red $ x $ star", "hard: a red $ x $ star"} < set(texts)
    (page,) = pypdf.PdfReader(tmp_path / "a.pdf").pages
    assert "hard: a red" in page.extract_text()
    assert {font["/Subtype"] for font in page["/Resources"]["/Font"].values()} == {"/Type0"}
    assert Image.open(tmp_path / "a.png").width > 400
    assert "No caption has the word 'cat'" in cli(*line, words="cat", out=tmp_path / "b.pdf").err
    assert ".pdf, .svg or .png" in cli(*line, out=tmp_path / "b.jpg").err
    assert not list(tmp_path.glob("b.*"))


def test_a_figure_warns_of_an_unfamiliar_picture(cli, runs, photo, tmp_path, monkeypatch):
    monkeypatch.setattr("captioning.inference.novelty.unfamiliar", lambda *_: [True])
    outcome = cli("figure", runs / "soft", photo=photo, out=tmp_path / "a.svg", style="spotlight")
    text = " ".join(x.text for x in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text"))
    assert "unlike those" in outcome.err and "unlike those" in text and "Light: attention" in text


def test_a_figure_draws_attributions_under_attention(cli, runs, photo, tmp_path):
    line = ["figure", runs / "hard", "--attribution", "gradient", "occlusion", "--words", "red"]
    assert cli(*line, photo=photo, text="a red", out=tmp_path / "a.svg").code == 0
    texts = [x.text for x in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")]
    lost = captioning.load(runs / "hard").attribute(photo, "a red", "occlusion")[1].max()
    assert texts.count("red") == 3 and {"hard, by gradient", f"peak {lost:.2g} nats"} < set(texts)

"""A caption that reaches the length limit before it ends is marked in every output."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest

import captioning
from captioning.data.vocabulary import END


@pytest.mark.parametrize("cut", [True, False])
def test_every_output_says_whether_a_caption_was_cut(cut, cli, runs, toy, tmp_path):
    model, photo = captioning.load(runs / "soft"), toy / "scenes" / "0001.png"
    model.settings = replace(model.settings, max_words=2)
    model.decoder.output.bias.data[END] = -50 if cut else 50  # it never ends, or ends at once
    model.save(file := tmp_path / "model.safetensors")

    caption = model.caption(photo)
    assert caption.cut == caption.sentence.endswith("...") == ("cut=True" in repr(caption)) == cut
    assert ("Cut off" in caption.drawing().legend) == cut
    assert not model.explain(photo, "a red star").cut

    assert cli("caption", file, photo).out.endswith("[cut off]\n") == cut
    line = cli("caption", file, photo, "--json", top=1).json
    assert line["cut"] is line["top"][0]["cut"] is cut
    (row,) = csv.DictReader(io.StringIO(cli("caption", file, photo, "--csv").out))
    assert row["cut"] == json.dumps(cut)

    printed = cli("evaluate", file, arrays=tmp_path / "a.npz", per_image=tmp_path / "a.csv").out
    assert ("length limit: 7 captions" in printed) == cut
    scores, predictions = (
        json.loads((tmp_path / "eval" / f"test-{name}.json").read_text())
        for name in ("scores", "predictions")
    )
    assert scores["cut_off"] == sum("cut" in entry for entry in predictions) == 7 * cut
    assert np.load(tmp_path / "a.npz")["cut"].tolist() == [cut] * 7
    rows = csv.DictReader(io.StringIO((tmp_path / "a.csv").read_text()))
    assert {row["cut"] for row in rows} == {json.dumps(cut)}

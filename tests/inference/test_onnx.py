"""The exported script against the package."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import captioning
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.encoder import build_encoder
from captioning.inference import onnx_export
from captioning.system.devices import choose_device
from captioning.training.planning import resolve
from tests.support import EXAMPLES

WORDS = ["a", "joe", "'s", "dog", "$", "5", "狗", "猫", "."]


@pytest.fixture(scope="module")
def photos(toy):
    return sorted((toy / "scenes").iterdir())[:6]


def untrained(attention="soft", **settings):
    torch.manual_seed(0)
    small = {"encoder": "tests.inference.test_onnx:patches", "image_size": 32, "hidden_size": 16}
    config = captioning.Config(attention, **small, max_words=8, **settings)
    settings = resolve(config)
    encoder = build_encoder(settings, choose_device("cpu"), "fp32")
    model = captioning.Captioner(settings, Vocabulary(WORDS), encoder)
    model.spellings = {"joe": "Joe"}
    model.decoder.output.bias.data[2] -= 1  # or every caption ends at once
    return model


def patches():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Tanh())


@pytest.fixture(scope="module")
def xu():
    model = untrained(decoder="xu", sentinel=True, no_repeat=3, embedding_size=256)
    return model, onnx_export.onnx_files(model)


@pytest.fixture
def transformer():
    """Its state grows with each word."""
    model = untrained(decoder=EXAMPLES[2])
    return model, onnx_export.onnx_files(model)


@pytest.fixture
def marginal():
    model = untrained("hard", readout="marginal")
    return model, onnx_export.onnx_files(model)


def load_script(files, folder):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return runpy.run_path(folder / "caption.py")["Model"]()


@pytest.mark.parametrize("decoder", ["xu", "transformer", "marginal"])
@pytest.mark.slow
def test_the_same_captions_and_maps_at_any_beam(decoder, request, photos, tmp_path):
    model, files = request.getfixturevalue(decoder)
    script = load_script(files, tmp_path)
    for photo, beam in zip(photos, (1, 2, 3, 5, 12, 40), strict=True):
        ours, theirs = script.caption(photo, beam), model.caption(photo, beam=beam)
        assert (ours["caption"], ours["sentence"]) == (theirs.text, theirs.sentence)
        assert ours["log_prob"] == pytest.approx(theirs.log_prob, abs=1e-3)
        np.testing.assert_allclose(ours["attention"], theirs.attention, atol=1e-3)
    words = ["a", "joe", "'s", "$", "5", "狗", "猫"]
    assert script.joined(words, as_sentence=True) == "A Joe's $5 狗猫。"


def test_the_command_and_its_script_without_torch(cli, photos, tmp_path):
    model = untrained("hard")
    model.save(tmp_path / "mine.safetensors")
    line = "export", tmp_path / "mine.safetensors", tmp_path / "out", "--onnx", "--trust"
    assert cli(*line).code == 0 and "nothing was overwritten" in cli(*line).err
    for private in (tmp_path.name, sys.prefix, captioning.__path__[0]):
        assert not any(private.encode() in file.read_bytes() for file in tmp_path.glob("out/*"))

    (exif := Image.Exif())[274] = 6  # on its side, as a phone saves it
    Image.open(photos[0]).convert("CMYK").save(turned := tmp_path / "turned.jpg", exif=exif)
    given = [*map(str, photos), str(tmp_path / "absent.jpg"), str(turned)]
    without = "import runpy, sys; sys.modules.update(torch=None, captioning=None); del sys.argv[0]"
    command = [sys.executable, "-c", f"{without}; runpy.run_path(sys.argv[0], None, '__main__')"]
    done = subprocess.run(
        [*command, tmp_path / "out" / "caption.py", "--json", *given], capture_output=True
    )
    assert done.returncode == 1 and b"absent.jpg cannot be read" in done.stderr
    lines = map(json.loads, done.stdout.splitlines())
    for line, result in zip(lines, model.caption_many(given), strict=True):
        if "error" not in line:
            assert (line["caption"], line["cut"]) == (result.text, result.cut)
            assert line["log_prob"] == pytest.approx(result.log_prob, abs=1e-3)
            assert np.array_equal(line["attention"], result.attention)


def test_int8_is_smaller_and_close(xu, photos, tmp_path):
    model, files = xu
    small = {name: onnx_export.in_int8(files[name]) for name in ("start.onnx", "step.onnx")}
    found = load_script(files | small, tmp_path).caption(photos[0])
    assert found["log_prob"] == pytest.approx(model.caption(photos[0]).log_prob, rel=0.05)
    assert len(small["step.onnx"]) < len(files["step.onnx"]) / 2


def test_a_model_that_cannot_be_converted_is_refused(cli, tmp_path):
    untrained("random").save(tmp_path / "mine.safetensors")
    outcome = cli("export", tmp_path / "mine.safetensors", tmp_path / "out", "--onnx", "--trust")
    assert "Export it without --onnx" in outcome.err and not (tmp_path / "out").exists()


def test_the_encoders_licence_goes_with_its_weights(runs):
    notice = captioning.load(runs / "soft").encoder.licence_notice()
    assert "timm/resnet18.a1_in1k" in notice and "END OF TERMS AND CONDITIONS" in notice

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import captioning
from captioning.cli import COMMANDS
from captioning.config.settings import TABLE, flag
from captioning.data.images import load_pixels
from captioning.encoders.cache import FeatureCache
from captioning.runs import formats
from captioning.system import files
from captioning.system.files import content_hash
from tests.support import picture


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_the_python_interface(runs, toy, kind):
    model, path = captioning.load(runs / kind), toy / "scenes" / "0040.png"
    result = model.caption(path)
    assert result.text == " ".join(result.words) == model.caption(Image.open(path)).text
    assert result.attention.shape == (len(result.words), 3, 3)
    np.testing.assert_allclose(result.attention.sum((1, 2)), 1, rtol=1e-5)
    assert result._repr_png_().startswith(b"\x89PNG")
    if kind == "hard":
        likeliest = result.distribution == result.distribution.max((1, 2), keepdims=True)
        assert np.array_equal(result.attention, likeliest)


def test_captioning_sees_the_features_that_training_saw(runs, toy):
    model, path = captioning.load(runs / "soft", device="cpu"), toy / "scenes" / "0005.png"
    cached = FeatureCache(files.cache_folder(), model.encoder).read([content_hash(path)])
    assert np.array_equal(cached.ravel(), model.encoder.encode(load_pixels(path, 96)[None]).ravel())


def test_alone_or_in_a_batch(runs, toy):
    model, paths = captioning.load(runs / "hard"), sorted((toy / "scenes").iterdir())[:7]
    for path, together in zip(paths, model.caption_many(paths), strict=True):
        alone = model.caption(path)
        assert (alone.text, alone.log_prob) == (
            together.text,
            pytest.approx(together.log_prob, abs=1e-4),
        )


def test_a_folder_with_awkward_names_and_a_bad_file(cli, runs, tmp_path):
    names = ["a/1.jpg", "b/1.jpg", "my photos/a b #1%.jpg"]
    for seed, name in enumerate(names):
        picture(tmp_path / "in" / name, seed)
    (tmp_path / "in" / "a" / "2.jpg").write_text("not a photograph")
    outcome = cli(
        "caption",
        runs / "hard",
        tmp_path / "in",
        tmp_path / "gone.jpg",
        "--json",
        overlay=tmp_path / "out",
    )
    assert outcome.code == 1
    assert [("caption" in line, "error" in line) for line in outcome.lines] == [
        (ok, not ok) for ok in (True, False, True, True, False)
    ]
    assert outcome.lines[3]["image"] == str(tmp_path / "in" / names[2])
    assert (
        sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".gif"] * 3 + [".png"] * 3
    )


def test_an_empty_folder_is_named(cli, runs, tmp_path):
    outcome = cli("caption", runs / "soft", tmp_path)
    assert outcome.code == 1 and f"{tmp_path} holds no photographs" in outcome.err


def test_top(cli, runs, toy):
    line = cli("caption", runs / "soft", toy / "scenes" / "0001.png", "--json", top=5).json
    assert (
        line["top"][0]["caption"] == line["caption"]
        and len({c["caption"] for c in line["top"]}) == 5
    )
    assert all(entry["log_prob"] < 0 for entry in line["top"])


def test_the_model_file_alone_captions(cli, runs, toy, tmp_path, monkeypatch):
    shutil.copy(runs / "hard" / "model.safetensors", tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    expected = json.loads((runs / "hard" / "eval" / "test-predictions.json").read_text())[0]
    assert (
        cli("caption", "mine", toy / "scenes" / "0039.png", "--json").json["caption"]
        == expected["caption"]
    )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_model_files_are_refused_and_run_nothing(runs, weights, tmp_path):
    good = runs / "soft" / "model.safetensors"
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-9])
    torch.save(Trap(tmp_path / "sprung"), tmp_path / "pickle")
    tensors, header = formats.read_tensors(good, "model")
    safetensors.torch.save_file(
        tensors, tmp_path / "newer", {formats.MARK: json.dumps(header | {"format_version": 99})}
    )
    formats.write_tensors(tmp_path / "other", "model", tensors, header | {"encoder": "0"})
    for path, cause in {
        tmp_path / "cut": "cut short",
        tmp_path / "pickle": "not a show-attend-tell model",
        tmp_path / "newer": "format version 99.*Upgrade",
        tmp_path / "other": "other resnet18 weights",
        weights: "not written by show-attend-tell",
        runs / "soft" / "last.safetensors": "is not a model",
    }.items():
        with pytest.raises(captioning.CaptioningError, match=f"{path.name}.*{cause}"):
            captioning.load(path)
    assert not (tmp_path / "sprung").exists()


def test_help_never_imports_torch():
    script = f"""
import contextlib, sys
from captioning.cli import main
for command in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
main(["train", "--help-all"])
assert "torch" not in sys.modules
"""
    assert "--batch-size" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_the_help_of_train_fits_a_screen_and_leads_to_every_flag(cli):
    short, whole = cli("train", "--help").out, cli("train", "--help-all").out
    assert len(short.splitlines()) <= 50 and max(map(len, short.splitlines())) <= 100
    assert all(name in short for name in ("--data", "--preset", "--estimator", "--help-all"))
    listed = set(re.findall(r"^  (--[\w-]+)", whole, re.MULTILINE))
    assert listed >= {flag(name) for name in TABLE if name != "attention"}
    assert len(re.findall(r"^\S.*:\n  --", whole, re.MULTILINE)) > 4  # named groups


def test_the_public_names():
    released = "Caption Captioner CaptioningError Config evaluate load report resume score train"
    names = sorted(f"{released} faithfulness".split())
    assert [getattr(captioning, name).__name__ for name in captioning.__all__] == names


def test_either_map_can_be_drawn_and_is_named(cli, runs, toy, tiny, tmp_path):
    photo = toy / "scenes" / "0001.png"
    for name in ("attention", "posterior"):
        assert cli("caption", runs / "hard", photo, overlay=tmp_path, map=name).code == 0
    before, after = (Image.open(tmp_path / f"0001-{n}.png") for n in ("attention", "posterior"))
    assert before.tobytes() != after.tobytes()
    result = captioning.load(runs / "hard").caption(photo)
    assert "after the word" in result.drawing("posterior").legend
    assert result.posterior.shape == result.distribution.shape
    np.testing.assert_allclose(result.posterior.sum((1, 2)), 1, rtol=1e-5)

    assert cli("train", "soft", **tiny, decoder="xu", train_images=4, out=tmp_path / "xu").code == 0
    assert captioning.load(tmp_path / "xu").caption(photo).posterior is None
    refused = cli("caption", tmp_path / "xu", photo, overlay=tmp_path, map="posterior")
    assert refused.code == 1 and "no map after the word" in refused.err


@pytest.mark.slow
def test_the_package_leaves_globals_as_it_found_them(runs, toy):
    script = f"""
import importlib, logging, pkgutil, sys
from PIL import Image
log = logging.getLogger("captioning")
state = lambda: (Image.MAX_IMAGE_PIXELS, log.handlers[:], log.level, log.propagate, sys.path[:])
import torch, torchvision
before = state()
import captioning
for module in pkgutil.walk_packages(captioning.__path__, "captioning."):
    importlib.import_module(module.name)
assert state() == before
captioning.evaluate({str(runs / "soft")!r}, out=sys.argv[1])
captioning.load({str(runs / "soft")!r}).caption({str(toy / "scenes" / "0001.png")!r})
assert state() == before
"""
    command = [sys.executable, "-c", script, toy.parent / "globals"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Predictions:" in done.stderr  # with no logging set up, progress still shows


def test_a_model_can_be_sent_to_another_process(runs, toy):
    model, path = captioning.load(runs / "hard"), toy / "scenes" / "0040.png"
    assert pickle.loads(pickle.dumps(model)).caption(path).log_prob == model.caption(path).log_prob

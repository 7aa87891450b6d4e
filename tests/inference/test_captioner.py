"""The forms that a photograph may take, and the model's own way of decoding."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import captioning
from captioning import CaptioningError
from captioning.data.images import load_pixels
from captioning.encoders.cache import FeatureCache
from captioning.system import files
from captioning.system.files import content_hash
from tests.support import picture


@pytest.fixture
def model(runs):
    return captioning.load(runs / "soft")


def test_every_form_of_a_photograph_gives_the_same(model, toy):
    path = toy / "scenes" / "0040.png"
    expected, array = model.caption(path), np.array(Image.open(path))
    with path.open("rb") as file:
        forms = [path.read_bytes(), file, file, io.BytesIO(path.read_bytes()), array]
        results = [model.caption(form) for form in forms]
        results += [result for form in forms for result in model.caption_many(form)]
    results += model.caption_many(array[None])
    array[:] = 0  # the result has its own copy, and does not need the closed file
    assert [result.log_prob for result in results] == [expected.log_prob] * 11
    assert all(result.overlay() == expected.overlay() for result in results[:5:2])


@pytest.mark.parametrize(
    ("photo", "remedy"),
    [
        (b"", "not an image"),
        (np.zeros((8, 8, 3)), "give uint8"),
        (np.zeros((3, 8, 8), np.uint8), "give uint8"),
        (io.StringIO("text"), 'opened with "rb"'),
        (None, "give a path"),
    ],
)
def test_what_is_not_a_photograph_is_refused(model, photo, remedy):
    with pytest.raises(CaptioningError, match=remedy):
        model.caption(photo)
    assert isinstance(next(model.caption_many([photo])), CaptioningError)


def test_one_photograph_is_encoded_alone(model, toy):
    sizes = []
    with model.encoder.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0]))):
        model.caption(toy / "scenes" / "0040.png")
    assert sizes == [1]


def test_a_new_model_does_not_loop_unless_allowed_to(model, toy):
    photo, bias = toy / "scenes" / "0040.png", model.decoder.output.bias.data
    bias[model.vocabulary.words.index("red")] += 50
    assert "red red red" not in model.caption(photo).text
    assert "red red red" in model.caption(photo, no_repeat=0).text
    model.settings = replace(model.settings, no_repeat=0)  # as in files of formats 1 and 2
    assert "red red red" in model.caption(photo).text


def test_one_path_is_not_taken_letter_by_letter(runs, tmp_path):
    model, image = captioning.load(runs / "soft"), picture(tmp_path / "a.jpg")
    picture(tmp_path / "b.jpg")
    for given, count in ((str(tmp_path), 2), (tmp_path / "a.jpg", 1), (image, 1)):
        assert [type(result) for result in model.caption_many(given)] == [
            captioning.Caption
        ] * count
    for columns in (0, -1, 1.5):
        with pytest.raises(captioning.CaptioningError, match="whole number from 1"):
            model.caption(image).overlay(columns)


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


def test_a_model_can_be_sent_to_another_process(runs, toy):
    model, path = captioning.load(runs / "hard"), toy / "scenes" / "0040.png"
    assert pickle.loads(pickle.dumps(model)).caption(path).log_prob == model.caption(path).log_prob

"""The forms that a photograph may take, and the model's own way of decoding."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import captioning
from captioning import CaptioningError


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

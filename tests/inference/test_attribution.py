import numpy as np
import pytest
import torch
from PIL import Image

import captioning
from captioning import CaptioningError, Config
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.encoder import build_encoder
from captioning.training.planning import resolve
from tests.support import DECODERS, EXAMPLES

TEXT = "a red circle"
RNG = np.random.default_rng(0)
PHOTO, NOISE = RNG.integers(0, 256, (2, 64, 64, 3), np.uint8)


def small_network():
    """Smooth, with 4x4 cells at 64 pixels that each see beyond their own square."""
    layers = torch.nn.Conv2d(3, 8, 32, 16, 8), torch.nn.Tanh()
    return torch.nn.Sequential(*layers)


def untrained(attention="soft", words=None, **settings):
    plain = {
        "encoder": "tests.inference.test_attribution:small_network",
        "image_size": 64,
        "hidden_size": 16,
    }
    settings = resolve(Config(attention, **plain | settings))
    encoder = build_encoder(settings, torch.device("cpu"), settings.precision)
    return captioning.Captioner(settings, Vocabulary(words or TEXT.split()), encoder)


def faithful(**settings):
    preset = resolve(Config.from_preset("faithful"))
    kept = {name: getattr(preset, name) for name in ("tiles", "grid", "blind_start", "sentinel")}
    return untrained("hard", **kept | {"image_size": 32} | settings)


def log_probs(model, pixels, **options):
    return model.explain(Image.fromarray(pixels), TEXT, **options).word_log_probs


def noise_outside(box):
    left, top, right, bottom = (np.array(box) * 64).round().astype(int)
    changed = NOISE.copy()
    changed[top:bottom, left:right] = PHOTO[top:bottom, left:right]
    return changed


@pytest.mark.parametrize(
    ("settings", "exact"),
    [
        ({}, True),
        ({"sentinel": True}, True),
        ({"blind_start": False}, False),
        ({"tiles": (), "grid": None, "image_size": 64}, False),
        ({"intra": True}, False),
        ({"decoder": "xu"}, False),  # which remembers the cells of earlier words
    ],
)
def test_given_its_cell_a_faithful_word_depends_on_its_box_alone(settings, exact):
    model, cells = faithful(**settings), [(0, 0), (1, 2), (3, 3)]
    maps = np.zeros((3, *model.encoder.shape[:2]))
    for word, cell in enumerate(cells):
        maps[word][cell] = 1
    own = model.explain(Image.fromarray(PHOTO), TEXT, attention=maps)
    changes = (
        np.array(
            [log_probs(model, noise_outside(own.boxes[cell]), attention=maps) for cell in cells]
        )
        - own.word_log_probs
    )
    assert (abs(changes.diagonal()).max() < 1e-6) == exact
    assert abs(changes).max() > 1e-3  # the noise was in the other words' boxes


def test_steering_a_faithful_model_hides_the_rest_completely():
    model, region = faithful(), (0.25, 0.5, 0.5, 0.75)
    first, second = (
        model.caption(Image.fromarray(x), region=region) for x in (PHOTO, noise_outside(region))
    )
    assert (first.words, first.log_prob) == (second.words, second.log_prob)
    assert model.caption(Image.fromarray(NOISE), region=region).log_prob != first.log_prob


@pytest.mark.parametrize("decoder", DECODERS + EXAMPLES)
@pytest.mark.parametrize("sentinel", [False, True])
def test_a_given_map_is_read_in_place_of_the_models_own(decoder, sentinel):
    model, photo = untrained(decoder=decoder, sentinel=sentinel), Image.fromarray(PHOTO)
    own = model.explain(photo, TEXT)
    flipped = model.explain(photo, TEXT, attention=own.attention[:, ::-1] * 0.5)
    assert flipped.attention == pytest.approx(own.attention[:, ::-1] * 0.5)
    assert flipped.log_prob != own.log_prob
    if "MultiHead" not in decoder:  # whose map is the mean of several
        again = log_probs(model, PHOTO, attention=torch.tensor(own.attention))
        assert again == pytest.approx(own.word_log_probs, abs=1e-5)


@pytest.mark.parametrize("attention", ["soft", "hard"])
def test_occlusion_is_what_a_word_loses_when_a_box_is_grey(attention):
    model, greyed = untrained(attention), PHOTO.copy()
    greyed[16:32, 32:48] = 128
    found = model.attribute(Image.fromarray(PHOTO), TEXT, "occlusion")
    lost = log_probs(model, PHOTO) - log_probs(model, greyed)
    assert found[:, 1, 2] == pytest.approx(lost, abs=2e-3) and abs(lost).max() > 6e-3


@pytest.mark.parametrize("attention", ["soft", "hard", "random"])
def test_integrated_gradients_add_up_to_the_difference_from_grey(attention):
    model, photo = untrained(attention), Image.fromarray(PHOTO)
    maps = model.explain(photo, TEXT).attention if attention != "soft" else None
    found = model.attribute(photo, TEXT, "integrated-gradients", attention=maps, steps=64)
    grey = np.full_like(PHOTO, 128)
    gained = log_probs(model, PHOTO, attention=maps) - log_probs(model, grey, attention=maps)
    assert found.sum((1, 2)) == pytest.approx(gained, abs=0.02) and abs(gained).max() > 0.06


def test_integrated_gradients_add_up_where_a_faint_picture_is_already_recognised():
    """As with a pretrained encoder, nearly all the change comes in the path's first hundredth."""
    model = untrained()
    backbone, image = model.encoder.backbone, model.image_tensor(PHOTO)
    images = torch.cat([image, torch.full_like(image, 128 / 255)])
    grey = backbone(backbone.preprocess(images[1:]))
    backbone.register_forward_hook(lambda _, __, cells: grey + (300 * (cells - grey)).tanh())
    tokens = model.token_tensor(TEXT).expand(2, -1, -1)
    ends = model.decoder(model.encoder(images), tokens).log_prob[:, 0, :-1].detach().numpy()
    found = model.attribute(PHOTO, TEXT, "integrated-gradients", steps=2)
    assert found.sum((1, 2)) == pytest.approx(ends[0] - ends[1], rel=0.1)


@pytest.mark.parametrize("decoder", DECODERS + EXAMPLES)
def test_the_gradient_is_autograds_through_the_public_modules(decoder):
    model, photo = untrained(decoder=decoder), Image.fromarray(PHOTO)
    image = model.image_tensor(photo).requires_grad_()
    model.decoder(model.encoder(image), model.token_tensor(TEXT)).log_prob[0, 0, 2].backward()
    expected = torch.nn.functional.avg_pool2d(image.grad.norm(dim=1), 16)[0]
    model.decoder.zero_grad()
    assert model.attribute(photo, TEXT)[2] == pytest.approx(expected.numpy(), rel=1e-3)
    assert all(weight.grad is None for weight in model.decoder.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lime"}, "occlusion"),
        ({"attention": np.ones((2, 4, 4))}, r"\(3, 4, 4\)"),
        ({"attention": np.full((3, 4, 4), np.nan)}, "NaN"),
        ({"attention": "left"}, "numbers"),
        ({"steps": 0}, "steps"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(CaptioningError, match=message):
        untrained().attribute(Image.fromarray(PHOTO), TEXT, **options)

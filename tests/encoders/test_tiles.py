import numpy as np
import pytest
import torch
from PIL import Image

import captioning
from captioning import Config
from captioning.cli.train import config_from
from captioning.data.images import load_pixels
from captioning.encoders.encoder import Encoder
from captioning.encoders.tiles import Tiles, grid_boxes
from captioning.training import final_evaluation, planning

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [(40, 30), (64, 64), (224, 224), (500, 333)])
@pytest.mark.parametrize("pixels", [32, 168])
def test_no_pixel_outside_its_box_reaches_a_tile(size, pixels):
    tiles, rng = Tiles((0.6, 0.35), 3, pixels), np.random.default_rng(0)
    photo, noise = rng.integers(0, 256, (2, size[1], size[0], 3), np.uint8)

    def cut(array):
        resized = torch.tensor(load_pixels(Image.fromarray(array), tiles.picture_size))
        return tiles.encode(lambda x: x.flatten(1), resized.permute(2, 0, 1)[None].float())[0]

    whole = cut(photo)
    for cell in [(0, 0), (1, 1), (1, 2)]:
        left, top, right, bottom = tiles.boxes(size)[cell] * (size * 2)
        inside = np.s_[int(np.ceil(top)) : int(bottom), int(np.ceil(left)) : int(right)]
        changed = noise.copy()
        changed[inside] = photo[inside]
        same = (cut(changed) == whole).all(0)
        assert same[cell] and not same.all()


def test_tiles_of_several_sizes_each_hold_their_place_on_the_lattice():
    boxes, places = Tiles((0.6, 0.35, 0.2), 5, 112).boxes(), grid_boxes(5, 5)
    assert (boxes[..., :2] <= places[..., :2]).all() and (boxes[..., 2:] >= places[..., 2:]).all()
    assert (boxes[2, 1:4, 2] - boxes[2, 1:4, 0]) == pytest.approx([0.62, 0.37, 0.22], abs=0.01)


def test_a_tile_is_encoded_as_a_picture_of_its_own_and_cached_apart(weights):
    plain = Encoder("resnet18", 32, str(weights), CPU)
    tiled, other = (
        Encoder("resnet18", 32, str(weights), CPU, 2, "fp32", Tiles((side,), 2, 32))
        for side in (0.5, 0.6)
    )
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(tiled(images)[:, 1, 0], plain(images[..., 32:, :32])[:, 0, 0])
    assert len({plain.identity, tiled.identity, other.identity}) == 3


def test_the_faithful_preset_is_hard_unless_told_otherwise():
    config = config_from(["--preset", "faithful"])
    assert config == Config.from_preset("faithful")
    assert (config.attention, planning.label_of(config)) == ("hard", "hard-faithful")
    soft = planning.resolve(config_from(["soft", "--preset", "faithful", "--tiles", "0.5"]))
    assert (soft.attention, soft.tiles, soft.blind_start) == ("soft", (0.5,), True)


def test_the_faithful_preset_trains_reloads_and_fine_tunes(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    small = tiny | {"image_size": 32, "epochs": 1, "train_images": 4}
    outcome = cli("train", preset="faithful", grid=2, **small, out=tmp_path / "run")
    assert outcome.code == 0, outcome.err
    caption = captioning.load(tmp_path / "run").caption(Image.new("RGB", (300, 300)))
    assert caption.boxes[0, 0, 2] > caption.boxes[1, 1, 0]  # they overlap
    assert cli("train", "hard", **small, init=tmp_path / "run", out=tmp_path / "next").code == 0
    assert captioning.load(tmp_path / "next").encoder.boxes == pytest.approx(caption.boxes)

import resource
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from captioning import CaptioningError
from captioning.data.images import load_pixels
from captioning.encoders import cache
from captioning.encoders.cache import FeatureCache
from captioning.encoders.encoder import Encoder
from captioning.system.files import content_hash
from tests.support import picture

CPU = torch.device("cpu")


class Pixels:
    """An encoder whose features are the pixels themselves."""

    batch_size, count, arithmetic = 2, 0, "exact"

    def __init__(self, identity="pixels", size=4):
        self.cache_name, self.size, self.shape = identity, size, (size, size, 3)

    def encode(self, pixels):
        self.count += len(pixels)
        return pixels.astype(np.float16)


def pictures(folder, count):
    for n in range(count):
        picture(folder / f"{n}.png", n)
    return {content_hash(folder / f"{n}.png"): folder / f"{n}.png" for n in range(count)}


def fill(root, photos, encoder=None):
    """Fill a cache, check all that it holds, and say how many pictures were encoded."""
    cache = FeatureCache(root, encoder := encoder or Pixels())
    cache.fill(photos)
    for key, path in photos.items():
        assert np.array_equal(cache.read([key])[0], load_pixels(path, encoder.size).reshape(-1, 3))
    return encoder.count


def test_only_what_is_new_is_encoded(tmp_path):
    assert [fill(tmp_path, pictures(tmp_path, n)) for n in (3, 3, 5)] == [3, 0, 2]
    picture(tmp_path / "0.png", seed=99)
    replaced = {content_hash(tmp_path / "0.png"): tmp_path / "0.png"}
    counts = [fill(tmp_path, replaced, Pixels(name)) for name in ("pixels", "pixels", "other")]
    assert counts == [1, 0, 1]


def test_an_encoders_identity_follows_its_weights_and_size(weights, tmp_path):
    changed = bytearray(weights.read_bytes())
    changed[-4] ^= 1
    (tmp_path / "changed.safetensors").write_bytes(changed)
    variants = ((weights, 32), (weights, 64), (tmp_path / "changed.safetensors", 32))
    encoders = [Encoder("resnet18", size, str(x), torch.device("cpu")) for x, size in variants]
    assert len({encoder.identity for encoder in encoders}) == 3


def test_two_runs_fill_one_cache_together(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_IMAGES", 3)
    photos = pictures(tmp_path, 20)
    orders = [photos, photos, dict(reversed(photos.items()))]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda order: fill(tmp_path, order), orders))
    assert fill(tmp_path, photos) == 0


def test_a_half_written_or_damaged_shard_is_encoded_again(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_IMAGES", 2)
    fill(tmp_path, photos := pictures(tmp_path, 6))
    first, second, _ = tmp_path.glob("features/*/*.npy")
    first.with_suffix(".json").unlink()
    second.write_bytes(second.read_bytes()[:-1])
    assert fill(tmp_path, photos) == 4


def test_a_zeroed_shard_is_noticed_and_encoded_again(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_IMAGES", 2)
    fill(tmp_path, photos := pictures(tmp_path, 6))
    shard = min(tmp_path.glob("features/*/*.npy"))
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert [fill(tmp_path, photos) for _ in range(2)] == [2, 0]


def test_a_stopped_encoding_keeps_its_work(tmp_path, monkeypatch):
    on_disk = []

    class Stopped(Pixels):
        def encode(self, pixels):
            on_disk.append(sum(key in FeatureCache(tmp_path, self) for key in photos))
            if self.count == 10:
                raise KeyboardInterrupt
            return super().encode(pixels)

    photos, encoder = pictures(tmp_path, 14), Stopped()
    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: 1.5 * encoder.count))
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path, photos, encoder)
    assert on_disk == [0, 0, 4, 4, 8, 8]  # what a killed process would have left
    assert fill(tmp_path, photos) == 4


def test_the_disk_that_is_needed_is_stated(tmp_path, caplog):
    fill(tmp_path, pictures(tmp_path, 2), Pixels(size=100))
    with caplog.at_level("INFO", "captioning"):
        fill(tmp_path, pictures(tmp_path, 5), Pixels(size=100))
    assert "Encoding 3 images, once. They need 180 kB in" in caplog.text


def test_too_little_disk_is_refused_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**7))
    with pytest.raises(CaptioningError, match=r"need 30.0 MB.*10.0 MB free"):
        fill(tmp_path, pictures(tmp_path, 5), Pixels(size=1000))
    assert not (tmp_path / "features").exists()


def test_more_shards_than_file_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_IMAGES", 1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert fill(tmp_path, pictures(tmp_path, 300)) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_ten_times_the_images_take_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_IMAGES", 4)
    peaks = []
    for count in (16, 160):  # both more than the ten that are decoded ahead
        photos = pictures(tmp_path / str(count), count)
        tracemalloc.start()
        fill(tmp_path / str(count), photos, Pixels(size=160))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def features(root, photos, encoder):
    (found := FeatureCache(root, encoder)).fill(photos)
    return found.read(list(photos))


def test_bf16_features_are_the_same_whether_or_not_fp32_ones_are_cached(weights, tmp_path):
    photos = pictures(tmp_path, 3)
    full, low = (Encoder("resnet18", 32, str(weights), CPU, None, p) for p in ("fp32", "bf16"))
    cold = features(tmp_path / "cold", photos, low)
    assert not np.array_equal(features(tmp_path / "warm", photos, full), cold)
    assert np.array_equal(features(tmp_path / "warm", photos, low), cold)


class Centred(torch.nn.Module):
    """Subtracts its batch's mean, as a batch norm without running statistics does."""

    def forward(self, images):
        return (images - images.mean())[:, :, ::8, ::8]


SCALE = 1


class Scaled(torch.nn.Module):
    def __init__(self, by=1):
        super().__init__()
        self.by = by

    def forward(self, images):
        return self.by * SCALE * images[:, :, ::8, ::8]


@pytest.mark.parametrize("name", ["resnet18", f"{__name__}:Centred"])
def test_features_do_not_depend_on_the_rest_of_their_batch(name, weights, tmp_path):
    encoder = Encoder(name, 32, None if ":" in name else str(weights), CPU)
    photos = pictures(tmp_path, 6)
    together = features(tmp_path / "together", photos, encoder)
    alone = [features(tmp_path / "alone", dict([one]), encoder)[0] for one in photos.items()]
    assert np.array_equal(together, alone)


def test_an_encoder_that_computes_otherwise_gets_its_own_features(tmp_path, monkeypatch):
    def encoded():
        return features(tmp_path, photos, Encoder(f"{__name__}:Scaled", 32, None, CPU))

    photos = pictures(tmp_path, 2)
    before = encoded()
    monkeypatch.setitem(globals(), "SCALE", 2)  # the plug-in's file stays as it is
    assert np.array_equal(encoded(), 2 * before)


def test_each_argument_of_a_plug_in_has_its_own_features(tmp_path):
    plus, minus = (Encoder(f"{__name__}:Scaled(by={n})", 32, None, CPU) for n in ("+1", "-1"))
    photos = pictures(tmp_path, 2)
    assert plus.identity != minus.identity
    assert np.array_equal(features(tmp_path, photos, plus), -features(tmp_path, photos, minus))


def test_features_of_two_batch_sizes_are_never_mixed(tmp_path):
    class RunsOutOfMemory(Pixels):
        def encode(self, pixels):
            if self.count >= 2:
                self.batch_size, self.arithmetic = 1, "halved"
            return super().encode(pixels) + (self.arithmetic == "halved")

    photos = pictures(tmp_path, 5)
    halved = features(tmp_path, photos, RunsOutOfMemory())
    assert fill(tmp_path, photos) == 3  # it checks them too
    assert np.array_equal(halved, features(tmp_path, photos, Pixels()) + 1)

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


class Pixels:
    """An encoder whose features are the pixels themselves."""

    batch_size, count = 2, 0

    def __init__(self, identity="pixels", size=4):
        self.cache_names, self.size, self.shape = identity.split(), size, (size, size, 3)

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


def test_bf16_reuses_fp32_features_and_never_lends_its_own(tmp_path):
    low = "pixels-bf16 pixels"
    assert fill(tmp_path, pictures(tmp_path, 3)) == 3
    assert fill(tmp_path, pictures(tmp_path, 5), Pixels(low)) == 2
    assert fill(tmp_path, photos := pictures(tmp_path, 5)) == 2
    (own,) = tmp_path.glob("features/pixels-bf16-*/*.npy")
    np.save(own, np.load(own) * 0)
    assert not FeatureCache(tmp_path, Pixels(low)).read(list(photos)[3:]).any()

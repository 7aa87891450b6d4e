"""Every test runs with no network, no key and a HOME of its own."""

import json
import os
import signal
from dataclasses import fields
from pathlib import Path

import hypothesis
import pytest
import safetensors.torch
import torch
import torchvision

import captioning
from captioning.cli import main
from captioning.config.settings import EncoderSettings
from captioning.data import scenes
from captioning.encoders.encoder import build_encoder
from captioning.inference import captioner
from captioning.training import preparation
from tests.support import Outcome, flags

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
torch.set_num_threads(1)  # the models here are tiny, and subprocesses must match bit for bit


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("CAPTIONING_REAL_DATA"):
        pytest.skip("slow, and CAPTIONING_REAL_DATA is not set")


_encoders = {}


def _shared_encoder(settings, *arguments):
    """An encoder is frozen, so tests can share it. A plug-in's name may mean another each time."""
    key = (*(getattr(settings, field.name) for field in fields(EncoderSettings)), *arguments)
    if ":" in settings.encoder or key not in _encoders:
        _encoders[key] = build_encoder(settings, *arguments)
    return _encoders[key]


@pytest.fixture(scope="session", autouse=True)
def sealed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("CAPTIONING_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CAPTIONING_COCO_URL", "http://127.0.0.1:9")
        patch.setenv("CAPTIONING_METEOR", "0")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_X_DISABLE_STATS", "true")
        patch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        patch.delenv("DISPLAY", raising=False)
        for module in (captioner, preparation):
            patch.setattr(module, "build_encoder", _shared_encoder)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """An untrained ResNet-18. It sees colours, which is enough to learn something."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), path)
    return path


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a path with spaces") / "toy"
    scenes.write_scenes(folder, {"train": 33, "val": 6, "test": 7})
    return folder


@pytest.fixture(scope="session")
def tiny(toy, weights):
    """Settings for a run that takes about a second."""
    return {
        "data": str(toy),
        "encoder": "resnet18",
        "encoder_weights": str(weights),
        "image_size": 96,
        "hidden_size": 16,
        "embedding_size": 16,
        "attention_size": 8,
        "optimizer": "adamw",
        "schedule": "cosine",
        "epochs": 2,
        "batch_size": 4,
        "lr": 0.02,
        "device": os.environ.get("CAPTIONING_TEST_DEVICE", "cpu"),
        "precision": "fp32",
        "wandb": "off",
    }


@pytest.fixture(scope="session")
def runs(tiny, tmp_path_factory):
    """A finished soft and a finished hard run. Copy one before changing it."""
    root = tmp_path_factory.mktemp("runs")
    for kind in ("soft", "hard"):
        captioning.train(captioning.Config(kind, **tiny, out=str(root / kind)))
    return root


@pytest.fixture
def cli(capsys):
    """Run the command in this process."""

    def run(*arguments, **settings):
        capsys.readouterr()
        code = main([*map(str, arguments), *flags(settings)])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def write_json(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))
        return path

    return write

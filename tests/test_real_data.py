"""Opt-in: CAPTIONING_REAL_DATA names a folder with coco-sample/, coco-wide/, flickr8k/, formats/.

These also fetch the published weights of ResNet-18 and DINOv2.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import normalize

import captioning
from captioning.config.settings import Source
from captioning.data.images import load_pixels
from captioning.data.screening import duplicate_groups, inspect
from captioning.data.sources import load_dataset
from captioning.encoders.encoder import Encoder
from captioning.runs.models import DEMO_FOLDER
from tests.wheels import installed_from_wheels

DATA = Path(os.environ.get("CAPTIONING_REAL_DATA", "")).absolute()
pytestmark = pytest.mark.skipif(
    not os.environ.get("CAPTIONING_REAL_DATA"), reason="CAPTIONING_REAL_DATA is not set"
)
PUBLISHED = DATA / "formats/model_results_val2017_cut.json", DATA / "formats/captions_val2017.json"


def test_scores_of_a_published_model():
    """The expected figures here and below are pycocoevalcap 1.2's, with its Java tokeniser."""
    assert list(captioning.score(*PUBLISHED).values()) == pytest.approx(
        [1212, 65.655, 47.117, 32.521, 22.251, 48.190, 71.479], abs=0.01
    )


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_of_a_published_model_under_a_decimal_comma(monkeypatch):
    monkeypatch.delenv("CAPTIONING_METEOR")
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")
    assert captioning.score(*PUBLISHED)["meteor"] == pytest.approx(21.594, abs=0.01)


@pytest.mark.parametrize(
    ("name", "images", "captions", "splits"),
    [
        ("coco-sample", 2822, 14116, [2000, 222, 600]),
        ("flickr8k", 8092, 40460, [6000, 1000, 1000]),
        ("formats/captions_val2017.json", 5000, 25014, [4000, 500, 500]),
        ("formats/karpathy_dataset_coco_cut.json", 10, 50, [6, 2, 2]),
        ("formats/flickr8k_kaggle_captions.txt", 8091, 40455, [6473, 809, 809]),
        ("formats/flickr30k_results_part.csv", 1, 5, [1, 0, 0]),
        ("formats/flickr30k_test.json", 1000, 5000, [800, 100, 100]),
    ],
)
def test_counts(cli, name, images, captions, splits):
    found = cli("data", DATA / name, "--json").json
    assert (found["images"], found["captions"], list(found["splits"].values())) == (
        images,
        captions,
        splits,
    )


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("instances_val2017_cut.json", "instances file"),
        ("model_results_val2017_cut.json", "results file"),
    ],
)
def test_refusals(cli, name, reason):
    outcome = cli("data", DATA / "formats" / name)
    assert outcome.code == 1 and reason in outcome.err


def test_published_weights_learn_photographs(tmp_path):
    settings = {
        "encoder": "resnet18",
        "image_size": 128,
        "hidden_size": 128,
        "epochs": 4,
        "train_images": 500,
    }
    config = captioning.Config(
        "soft", data=str(DATA / "coco-sample"), **settings, wandb="off", out=str(tmp_path)
    )
    assert captioning.train(config)["val_cider"] > 25  # one caption for all images gets about 10


@torch.no_grad()
def test_dinov2s_published_weights_give_the_features_of_transformers():
    import transformers

    paths = sorted((DATA / "coco-sample" / "val2017").iterdir())[:2]
    pixels = np.stack([load_pixels(path, 224) for path in paths])
    found = Encoder("dinov2-small", 224, None, torch.device("cpu")).encode(pixels)
    network = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    expected = network(normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    cells = expected.last_hidden_state[:, 1:].view(found.shape)
    np.testing.assert_allclose(found, cells, rtol=1e-3, atol=1e-3)


def test_a_demo_model_from_a_wheel_in_an_empty_folder(tmp_path):
    environment = installed_from_wheels(tmp_path)
    (folder := tmp_path / "empty").mkdir()
    shutil.copy(tmp_path / "site/captioning/demo/photos/cat.jpg", folder / "photo.jpg")
    line = [tmp_path / "site/bin/captioning", "caption", "demo-hard", "photo.jpg", "--json"]
    out = subprocess.check_output([*line, "--overlay", "out"], cwd=folder, env=environment)
    assert "cat" in json.loads(out)["caption"].split()
    assert (folder / "out" / "photo-attention.png").exists()


def test_demo_best_captions_by_its_name(cli):
    outcome = cli("caption", "demo-best", DEMO_FOLDER / "photos/cat.jpg", "--json")
    assert "cat" in json.loads(outcome.out)["caption"].split()


def test_a_demo_model_is_fine_tuned(toy, tmp_path):
    settings = {"init": "demo-soft", "train_images": 16, "epochs": 20, "lr": 2e-3, "wandb": "off"}
    summary = captioning.train(captioning.Config("soft", data=toy, out=tmp_path, **settings))
    assert summary["test"]["cider"] > summary["start"]["test"]["cider"]


def test_a_demo_model_opens_on_another_kind_of_processor():
    line = [
        sys.executable,
        "-m",
        "captioning",
        "caption",
        "demo-hard",
        DEMO_FOLDER / "photos/cat.jpg",
    ]
    assert b"a cat" in subprocess.check_output(
        line, env=os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    )


@pytest.mark.parametrize(("name", "repeats"), [("scenes", 0), ("coco-wide", 0), ("flickr8k", 1)])
def test_no_distinct_photographs_are_taken_for_copies(name, repeats):
    """Flickr8k holds one file twice."""
    source = Source(data=name if name == "scenes" else DATA / name)
    photos = inspect(load_dataset(source).examples, source)
    groups = duplicate_groups(photos, source)
    assert len(set(groups)) == len({photo.key for photo in photos}) == len(photos) - repeats


def test_integrated_gradients_add_up_on_a_photograph():
    model, photo = captioning.load("demo-soft"), DEMO_FOLDER / "photos/cat.jpg"
    image, tokens = model.image_tensor(photo), model.token_tensor("a cat")
    with torch.no_grad():
        own, grey = (
            model.decoder(model.encoder(x), tokens).log_prob for x in (image, 0 * image + 0.5)
        )
    found = model.attribute(photo, "a cat", "integrated-gradients").sum((1, 2))
    assert found == pytest.approx((own - grey)[0, 0, :2].numpy(), rel=0.1)

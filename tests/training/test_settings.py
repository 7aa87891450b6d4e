"""What the user sets, what it resolves to, and what does nothing."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import captioning
from captioning import CaptioningError, Config
from captioning.cli.train import config_from
from captioning.config.settings import Settings
from captioning.runs.folder import Run
from captioning.runs.formats import with_released_defaults
from captioning.training import final_evaluation, planning
from captioning.training.defaults import Amount, resolve


@pytest.mark.parametrize(
    ("line", "unused", "reason"),
    [
        ("hard", "--focus 0.1", "it is for soft attention"),
        ("soft", "--estimator gumbel", "it is for hard attention"),
        ("random", "--samples 4", "it is for hard attention"),
        ("hard --estimator paper", "--discount 0.5", "--estimator paper has no use"),
        ("hard --estimator exact", "--samples 4", "--estimator exact has no use"),
        ("hard", "--temperature 2", "--estimator vimco has no use"),
        ("none", "--score dot", "does not choose where to look"),
        ("none", "--doubly-stochastic 1", "does not choose where to look"),
        ("soft", "--window-radius 0.2", "--window global has no use"),
        ("soft --score dot", "--attention-size 9", "--score dot has no use"),
        ("soft", "--intra-heads 2", "it needs --intra"),
    ],
)
def test_an_idle_setting_warns_and_names_nothing(line, unused, reason, caplog):
    without = planning.tidied(config_from(line.split()))
    assert not caplog.messages
    assert planning.tidied(config_from(f"{line} {unused}".split())) == without
    (warning,) = caplog.messages
    assert warning.startswith(f"{unused.split()[0]} does nothing") and reason in warning


@pytest.mark.parametrize("kind", ["soft", "hard", "none", "random"])
def test_a_preset_has_no_idle_setting(kind):
    assert not planning.unused_in(Config.from_preset("paper", kind))


def test_a_reading_flag_that_the_format_ignores_warns(cli, toy, tmp_path):
    assert "--caption-column does nothing" in cli("data", toy, caption_column="text").err
    (table := tmp_path / "a.csv").write_text("image,text\na.jpg,a dog\n")
    assert "does nothing" not in cli("data", table, caption_column="text", delimiter=",").err


def test_fine_tuning_says_that_it_keeps_the_architecture(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    small = tiny | {"epochs": 1, "train_images": 4}
    assert cli("train", "soft", **small, score="dot", intra=True, out=tmp_path / "dot").code == 0
    asked = {"init": tmp_path / "dot", "score": "additive", "intra": False}
    tuned = cli("train", "soft", **small, **asked, out=tmp_path / "tuned")
    assert tuned.code == 0 and Run(tmp_path / "tuned").settings().score == "dot"
    assert "--score additive does nothing" in tuned.err and "--intra False does" in tuned.err


def test_paths_and_numpy_numbers_are_taken(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    paths = {name: Path(tiny[name]) for name in ("data", "encoder_weights")}
    numbers = {"epochs": np.int64(1), "lr": np.float32(0.5), "train_images": 4.0}
    captioning.train(Config(**tiny | paths | numbers, out=tmp_path / "run", cache=tmp_path / "c"))
    assert json.loads((tmp_path / "run" / "config.json").read_text())["config"]["lr"] == 0.5


@pytest.mark.parametrize(
    "settings", [{"epochs": "3"}, {"epochs": 2.5}, {"data": ["a"]}, {"lr": "x"}]
)
def test_a_value_of_the_wrong_type_is_named(settings):
    with pytest.raises(CaptioningError, match=f"--{next(iter(settings))} cannot be"):
        Config(**settings)


def test_every_setting_is_resolved():
    ours, theirs = ({field.name for field in dataclasses.fields(c)} for c in (Config, Settings))
    assert ours ^ theirs == {"trust", "decay_everything"}


COCO_WIDE = Amount(6000, 30_000)


@pytest.mark.parametrize(
    ("line", "encoder", "pixels"),
    [
        ("", "convnext-tiny", 224),
        ("--encoder-weights mine.pth", "resnet50", 256),
        ("--grid 8", "convnext-tiny", 256),
        ("--grid 10 --tiles 0.3", "convnext-tiny", 224),
        ("--preset best", "siglip-base", 224),
        ("--preset best --encoder-weights mine.pth", "dinov2-small", 336),
        ("--preset best --encoder resnet50", "resnet50", 336),
        ("--preset faithful", "convnext-tiny", 128),
        ("--preset faithful --encoder-weights mine.pth", "dinov2-small", 168),
    ],
)
def test_a_line_that_was_written_for_a_release_still_fits_its_encoder(line, encoder, pixels):
    settings = resolve(config_from(f"soft --data coco {line}".split()), COCO_WIDE)
    assert (settings.encoder, settings.image_size) == (encoder, pixels)


def test_a_run_of_version_3_keeps_its_recipe():
    """As that release resolved it."""
    then = resolve(with_released_defaults(Config(data="coco"), 3, COCO_WIDE.images), COCO_WIDE)
    assert (then.encoder, then.image_size, then.embedding_size) == ("resnet50", 256, 256)
    assert (then.optimizer, then.schedule, then.lr, then.batch_size) == (
        "adamw",
        "cosine",
        3e-3,
        16,
    )
    assert (then.epochs, then.weight_decay, then.dropout, then.cell_dropout) == (8, 0.21, 0.3, 0.4)


def test_the_best_preset_keeps_its_folder_and_an_old_runs_encoder():
    best, siglip = (
        Config.from_preset("best", data="coco"),
        Config(data="coco", encoder="siglip-base"),
    )
    names = [planning.folder_of(config).name for config in (best, siglip)]
    assert names == ["coco-soft-best", "coco-soft-siglip-base"]
    resumed = resolve(siglip, COCO_WIDE).as_config()
    then = [resolve(with_released_defaults(c, 3), COCO_WIDE) for c in (best, siglip, resumed)]
    assert [(s.encoder, s.image_size, s.grid) for s in then] == [
        ("dinov2-small", 336, 8),
        *[("siglip-base", 224, 7)] * 2,
    ]


def test_the_two_recipes_are_different_arms_and_a_spelt_out_one_keeps_its_folder():
    usual, adamw = Config(data="coco"), Config(data="coco", optimizer="adamw", batch_size=16)
    arms = [planning.arm_of(resolve(c, COCO_WIDE), COCO_WIDE, "fp32") for c in (usual, adamw)]
    assert arms == ["soft", "soft-adamw"]
    assert planning.folder_of(adamw) == Path("runs/coco-soft")


def test_an_unreadable_photograph_does_not_rename_the_arm(toy, weights, tmp_path, monkeypatch):
    """Without it, an epoch has a step less, and the default number of epochs is another."""
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    data = shutil.copytree(toy, tmp_path / "data")
    (data / "scenes" / "0003.png").write_bytes(b"")
    settings = {"encoder": "resnet18", "image_size": 32, "hidden_size": 4, "patience": 1}
    config = Config(data=data, encoder_weights=weights, batch_size=8, wandb="off", **settings)
    captioning.train(dataclasses.replace(config, out=tmp_path / "run"))
    (row,) = captioning.report([tmp_path / "run"], tmp_path / "report.html")["cells"]
    assert row["arm"] == "soft-resnet18-image-size32-hidden-size4-patience1-batch-size8"

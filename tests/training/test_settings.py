"""What the user sets, what it resolves to, and what does nothing."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import captioning
from captioning import CaptioningError, Config
from captioning.cli.train import config_from
from captioning.comparison.jobs import plan
from captioning.config.settings import TABLE, flag
from captioning.runs.folder import Run
from captioning.training import final_evaluation, pipeline, planning
from captioning.training.recipe import DataStats, recipe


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
    without = planning.normalised(config_from(line.split()))
    assert not caplog.messages
    assert planning.normalised(config_from(f"{line} {unused}".split())) == without
    (warning,) = caplog.messages
    assert warning.startswith(f"{unused.split()[0]} does nothing") and reason in warning


@pytest.mark.parametrize("kind", ["soft", "hard", "none", "random"])
def test_a_preset_has_no_idle_setting(kind):
    assert not planning.unused_in(Config.from_preset("paper", kind))


def test_a_reading_flag_that_the_format_ignores_warns(cli, toy, tmp_path):
    assert "--caption-column does nothing" in cli("data", toy, caption_column="text").err
    (table := tmp_path / "a.csv").write_text("image,text\na.jpg,a dog\n")
    assert "does nothing" not in cli("data", table, caption_column="text", delimiter=",").err


def test_fine_tuning_keeps_the_architecture_and_refuses_another(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    small = tiny | {"epochs": 1, "train_images": 4}
    assert cli("train", "soft", **small, score="dot", out=tmp_path / "dot").code == 0
    small |= {"init": tmp_path / "dot", "out": tmp_path / "tuned"}
    assert "Leave out --score additive" in cli("train", "soft", **small, score="additive").err
    assert cli("train", "soft", **small).code == 0
    assert Run(tmp_path / "tuned").settings().score == "dot"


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


COCO = DataStats(6000, 30_000)


def resolved(line, data=COCO):
    return planning.resolve(config_from(f"{line} --data coco".split()), data)


@pytest.mark.parametrize(
    ("line", "added", "changed"),
    [
        ("soft", "--reward cider", {"reward"}),
        ("soft", "--optimizer adamw", {"optimizer"}),
        ("soft", "--hidden-size 64", {"hidden_size"}),
        ("soft", "--batch-size 8", {"batch_size"}),
        ("soft", "--encoder-weights mine.pth", {"encoder_weights"}),
        ("soft", "--grid 4", {"grid"}),
        ("hard", "--estimator reinforce", {"estimator", "samples"}),
        ("hard --decoder xu", "--estimator soft-baseline", {"estimator", "samples"}),
    ],
)
def test_one_flag_changes_one_thing(line, added, changed):
    assert resolved(line).differences(resolved(f"{line} {added}")).keys() == changed


def test_the_recipe_has_no_cliff():
    recipes = [recipe(DataStats(images, 5 * images)) for images in range(100, 50_000)]
    for first, second in itertools.pairwise(recipes):
        for name in first.keys() - {k for k, _ in first.items() & second.items()}:
            assert abs(first[name] - second[name]) <= max(0.15 * first[name], 1), name


def test_later_layers_overrule_earlier_ones():
    assert resolved("hard", DataStats(500, 2500)).epochs > TABLE["epochs"].default
    assert resolved("hard --estimator paper").expected_share == 0.5
    assert resolved("hard --preset paper").entropy_weight == 0.128
    assert resolved("hard --preset paper --entropy-weight 1").entropy_weight == 1


def test_a_run_prints_what_it_chose_from_the_data(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    err = cli("train", **tiny, train_images=4, out=tmp_path).err
    (line,) = (line for line in err.splitlines() if line.startswith("Chosen from the data"))
    assert f"--weight-decay {Run(tmp_path).settings().weight_decay}" in line
    assert "--epochs" not in line


def test_compare_gives_every_size_one_recipe(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    monkeypatch.setattr(pipeline.planning, "recipe", lambda data: {"beam": 1 + data.images // 10})
    jobs = plan({"soft": Config(**tiny | {"epochs": 1})}, [0], [4, 24], tmp_path)
    for job in jobs:
        captioning.train(job.config)
    small, large = (job.run.settings() for job in jobs)
    assert small.differences(large).keys() == {"train_images"} and small.beam == 3


def test_different_settings_never_share_a_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    monkeypatch.chdir(tmp_path)
    config = Config(**tiny | {"epochs": 1}, train_images=4)
    namesake = config.replace(data=shutil.copytree(tiny["data"], tmp_path / "elsewhere" / "toy"))
    folders = [captioning.train(x)["run"] for x in (config, namesake, config, namesake)]
    assert folders[0] != folders[1] and folders[:2] == folders[2:]
    lines = ["", "--optimizer adamw", "--epochs 6", "--lr 0.0060001", "--tokenizer spaces"]
    configs = (config_from(f"soft --data coco {line}".split()) for line in lines)
    assert len(set(map(planning.default_folder, configs))) == len(lines)


def test_the_help_fits_a_screen_and_says_where_the_rest_is(cli):
    short, whole = cli("train", "--help").out, cli("train", "--help-all").out
    assert len(short.splitlines()) <= 50 and "--help-all" in short
    assert all(flag(name) in whole for name in TABLE.keys() - {"attention"})

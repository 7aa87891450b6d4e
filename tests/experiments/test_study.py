import csv
import gzip
import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from captioning import CaptioningError, Config, train
from captioning.config.settings import DEFAULTS, Source
from captioning.data import coco, scenes
from captioning.data.sources import load_dataset
from captioning.runs.migrations import FORMAT_VERSION
from captioning.training import final_evaluation
from captioning.training.planning import resolve
from experiments import (
    conditions,
    estimators,
    faithful_maps,
    flickr8k_search,
    integrated_gradients,
    paper_search,
    published,
    soft_vs_hard,
    steering,
    study,
    trials,
)
from experiments.study import Arm, Flags
from experiments.study_results import Results, conditions_of
from tests.support import snapshot


@pytest.fixture(autouse=True)
def no_overlays(monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)


def with_another_training_caption(data, copy):
    file = shutil.copytree(data, copy) / "dataset_scenes.json"
    content = json.loads(file.read_text())
    first = next(image for image in content["images"] if image["split"] == "train")
    first["sentences"][0]["raw"] = "something else"
    file.write_text(json.dumps(content))
    return str(copy)


def run_study(flags):
    soft_vs_hard.STUDY.run(flags)


@pytest.fixture
def small_study(tiny, tmp_path, monkeypatch):
    sizes = {name: x for name, x in tiny.items() if name not in ("data", "wandb")} | {"epochs": 1}
    arms = {"soft": Arm(2), "hard": Arm(1, ("marginal",))}
    monkeypatch.setattr(study, "QUICK", sizes)
    monkeypatch.setattr(soft_vs_hard, "STUDY", replace(soft_vs_hard.STUDY, arms=arms))
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")  # so that it is put back afterwards
    return Flags(tiny["data"], tuple(arms), quick=True, out=tmp_path / "study", wandb="off")


def test_a_study_keeps_every_caption_and_trains_only_what_its_results_lack(small_study, tmp_path):
    out = small_study.out
    run_study(replace(small_study, seeds=1))
    own = json.loads((out / "hard-0" / "eval" / "test-marginal-scores.json").read_text())
    assert (out / "report.html").exists()
    for lost in ("soft-0", "hard-0"):
        shutil.rmtree(out / lost)

    run_study(small_study)
    assert [folder.name for folder in out.glob("*-[0-9]")] == ["soft-1"]
    with gzip.open(out / "captions.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4 * 7
    marginal = [row for row in rows if row["readout"] == "marginal"]
    for metric in ("cider", "bleu4"):
        mean = sum(float(row[metric]) for row in marginal) / 7
        assert mean == pytest.approx(own[metric], abs=0.01)
    assert f"{own['cider']:.1f} ±" in (out / "tables.md").read_text()

    scenes.write_scenes(tmp_path / "other", {"train": 9, "val": 2, "test": 3})
    with pytest.raises(CaptioningError, match="other photographs or captions"):
        run_study(replace(small_study, data=str(tmp_path / "other")))


def test_a_study_takes_no_run_of_other_training_data_or_other_defaults(
    small_study, tmp_path, monkeypatch
):
    run_study(replace(small_study, arms=("soft",), seeds=1))
    before = snapshot(small_study.out)
    recaptioned = with_another_training_caption(small_study.data, tmp_path / "recaptioned")
    with pytest.raises(CaptioningError, match="other photographs or captions"):
        run_study(replace(small_study, data=recaptioned))
    monkeypatch.setitem(DEFAULTS, "clip", 7.0)
    for arms in (("soft",), ("hard",)):  # another arm shares the tables too
        with pytest.raises(CaptioningError, match=r"--clip 2\.0, which is now 7\.0"):
            run_study(replace(small_study, arms=arms))
    assert snapshot(small_study.out) == before


def test_results_that_cannot_be_checked_are_written_again_from_the_run_folders(small_study):
    run_study(one_run := replace(small_study, arms=("soft",), seeds=1))
    (run,), file = Results(small_study.out).runs, small_study.out / "runs.json"
    file.write_text(json.dumps([{k: x for k, x in run.items() if k != "format_version"}]))
    with pytest.raises(CaptioningError, match="Delete that file"):
        run_study(one_run)
    file.unlink()
    run_study(one_run)
    assert Results(small_study.out).runs == [run]  # with the same seconds, so it was not retrained


def test_data_that_changes_while_a_study_runs_is_kept_out(small_study, tmp_path, monkeypatch):
    recaptioned = with_another_training_caption(small_study.data, tmp_path / "recaptioned")

    def train_second_seed_on_other_data(config):
        return train(config.replace(data=recaptioned) if config.seed else config)

    monkeypatch.setattr(study, "train", train_second_seed_on_other_data)
    with pytest.raises(CaptioningError, match="other photographs or captions"):
        run_study(replace(small_study, arms=("soft",)))
    assert [run["seed"] for run in Results(small_study.out).runs] == [0]


def test_trials_join_only_those_of_the_same_data_and_defaults(tiny, tmp_path, monkeypatch):
    small = {name: x for name, x in tiny.items() if name not in ("data", "wandb", "precision")}
    first, second, third = (small | {"epochs": 1, "train_images": 8, "seed": n} for n in range(3))
    flags = trials.Flags(tiny["data"], out=tmp_path / "runs", results=tmp_path / "results")
    trials.run("mine", [first], flags)
    trials.run("mine", [first, second], flags)
    scenes.write_scenes(tmp_path / "other", {"train": 12, "val": 2, "test": 3})
    with pytest.raises(CaptioningError, match="other photographs or captions"):
        trials.run("mine", [third], replace(flags, data=str(tmp_path / "other")))
    monkeypatch.setitem(DEFAULTS, "clip", 7.0)
    with pytest.raises(CaptioningError, match="--clip"):
        trials.run("mine", [third], flags)
    assert [row["settings"] for row in trials.read("mine", flags.results)] == [first, second]


def test_the_ladder_is_measured_on_one_model_and_one_data_set(tiny, tmp_path, monkeypatch):
    small = {name: x for name, x in tiny.items() if name not in ("data", "wandb", "device")}
    probe, ladder = estimators._probe_settings, estimators.ladder
    monkeypatch.setattr(estimators, "_probe_settings", lambda name: small | probe(name))
    rungs = ("REINFORCE", "+ learned baseline", "exact sum")
    monkeypatch.setattr(estimators, "ladder", lambda x: {name: ladder(x)[name] for name in rungs})
    monkeypatch.setattr(estimators, "IMAGES", 8)
    flags = estimators.Flags(tiny["data"], out=tmp_path / "runs", results=tmp_path / "results")
    votes = estimators.measure("votes", {}, flags)
    variances = {name: rung["variance"] for name, rung in votes["rungs"].items()}
    assert variances["REINFORCE"] > variances["+ learned baseline"] > variances["exact sum"] == 0
    monkeypatch.setitem(DEFAULTS, "clip", 7.0)
    with pytest.raises(CaptioningError, match="--clip"):
        estimators.measure("xu", {"votes": votes}, flags)


def test_a_new_or_unused_setting_or_another_precision_makes_no_other_recipe():
    soft = conditions_of(
        next(run for run in Results(soft_vs_hard.STUDY.committed).runs if run["arm"] == "soft")
    )
    today = soft | {"format_version": FORMAT_VERSION, "settings": DEFAULTS | soft["settings"]}
    unused = today | {"settings": today["settings"] | {"samples": 9}}  # it is for hard attention
    used = today | {"settings": today["settings"] | {"epochs": 9}}
    rounded = today | {"settings": today["settings"] | {"precision": "bf16"}}
    assert conditions.changes([(soft, today), (soft, unused), (soft, rounded)]) == []
    assert conditions.changes([(soft, used)]) == ["--epochs 7, which is now 9"]


def test_coco_wide_with_other_training_images_is_not_coco_wide(tiny, monkeypatch):
    examples = load_dataset(Source(data=tiny["data"])).examples
    listed = [{"id": str(example.id), "split": example.split} for example in examples]
    monkeypatch.setattr(coco, "wide_list", lambda: listed)
    conditions.COCO_WIDE.require(tiny["data"], "")
    listed.append({"id": "another", "split": "train"})
    with pytest.raises(CaptioningError, match="other train images"):
        conditions.COCO_WIDE.require(tiny["data"], "")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (steering, {"data": "scenes"}),
        (steering, {"data": "coco-wide", "limit": 5}),
        (steering, {"data": "coco-wide", "models": ("demo-hard",)}),
        (integrated_gradients, {"words": 1}),
    ],
)
def test_other_flags_never_replace_a_committed_measurement(script, flags):
    name = script.__name__.removeprefix("experiments.") + ".json"
    with pytest.raises(CaptioningError, match="among the committed results"):
        script.main(**flags, out=trials.RESULTS / name)


def test_steering_with_other_flags_writes_under_runs(runs, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(published, "RESULTS", tmp_path / "committed")
    steering.main(str(toy), (str(runs / "soft"),), limit=2)
    assert list(snapshot(tmp_path)) == [tmp_path / "runs" / "steering.json"]
    assert json.loads((tmp_path / "runs" / "steering.json").read_text())["images"] == 2


def test_the_maps_that_are_tested_are_those_of_the_study_s_own_runs(
    small_study, tmp_path, monkeypatch, capsys
):
    run_study(replace(small_study, seeds=1))
    models = {file: file.read_bytes() for file in small_study.out.glob("*/model.safetensors")}
    monkeypatch.setattr(faithful_maps, "Flags", partial(Flags, quick=True, wandb="off"))
    faithful_maps.main(small_study.data, 2, small_study.out, tmp_path / "maps.json")

    assert models == {x: x.read_bytes() for x in small_study.out.glob("*/model.safetensors")}
    found = json.loads((tmp_path / "maps.json").read_text())
    for arm in ("soft", "hard"):
        saved = small_study.out / f"{arm}-0" / "eval" / "val-faithfulness.json"
        assert found[arm]["kinds"] == json.loads(saved.read_text())["kinds"]
    assert "words tested" in capsys.readouterr().out


def test_the_report_compares_with_soft_though_its_first_folder_is_lost(small_study):
    run_study(small_study)
    shutil.rmtree(small_study.out / "soft-0")
    run_study(small_study)
    assert "hard − soft" in (small_study.out / "report.html").read_text("utf-8")


@pytest.mark.parametrize("own", [False, True])
def test_other_data_adds_nothing_to_the_committed_results(own, tiny, tmp_path, monkeypatch):
    """A study in a folder of its own would still have to finish the committed search."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_RUN_GROUP", "tests")
    monkeypatch.setattr(trials, "RESULTS", tmp_path / "results")
    empty = replace(soft_vs_hard.STUDY, committed=tmp_path / "results" / "study")
    arm, out = ("paper-soft", tmp_path / "mine") if own else ("soft", None)
    with pytest.raises(CaptioningError, match="other test images than coco-wide"):
        empty.run(Flags(tiny["data"], (arm,), out=out, wandb="off"))
    assert not (tmp_path / "results").exists()


def test_captions_of_a_run_that_was_stopped_before_its_summary_do_not_count(tmp_path):
    row = {"readout": "expected", "image_id": 1, "caption": "a cat", "bleu4": 0}
    results = Results(tmp_path)
    results.add({"arm": "soft", "seed": 0}, [row | {"arm": "soft", "seed": 0, "cider": 10}])
    before = results.runs_file.read_bytes()
    results.add({"arm": "soft", "seed": 1}, [row | {"arm": "soft", "seed": 1, "cider": 20}])
    results.runs_file.write_bytes(before)

    again = Results(tmp_path)
    again.add({"arm": "soft", "seed": 1}, [row | {"arm": "soft", "seed": 1, "cider": 30}])
    assert Results(tmp_path).scores("cider")["soft", "expected"].tolist() == [[10], [30]]


@pytest.mark.parametrize("search", [paper_search.SEARCH, flickr8k_search.SEARCH])
def test_the_arms_of_a_search_get_as_many_trials_as_each_other(search):
    assert len({len(search.candidates(arm)) for arm in search.varied}) == 1


def test_the_ladders_baseline_is_what_words_of_the_usual_cost_would_earn():
    rung = estimators.ladder("xu")["+ reward to go"]
    estimator = estimators.MovingAverageToGo(resolve(Config(**rung)))
    estimator.baseline.fill_(-2)

    class Caption:
        log_prob = torch.tensor([[[-1.0, -2, -6, 0]]])
        mask = log_prob < 0

    reward, baseline = estimator.reward_and_baseline(Caption)
    assert reward.tolist() == [[[-9, -8, -6, 0]]]
    assert baseline.tolist() == [[[-6, -4, -2, 0]]]
    assert estimator.baseline.item() == pytest.approx(0.9 * -2 + 0.1 * -3)

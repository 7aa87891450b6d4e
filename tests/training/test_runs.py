"""Whole runs through the real command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import captioning
from captioning import Config
from captioning.cli.train import config_from
from captioning.model.attention.scores import SCORES
from captioning.model.attention.windows import WINDOWS
from captioning.runs.folder import Run
from captioning.runs.formats import read_tensors
from captioning.training import final_evaluation, loop, planning, preparation
from tests.support import picture, rows, snapshot


@pytest.mark.parametrize(("kind", "readout"), [("soft", "expected"), ("hard", "argmax")])
def test_a_run_folder(runs, kind, readout):
    run = runs / kind
    assert json.loads((run / "config.json").read_text())["format_version"] == 7
    assert len(list(run.glob("model.*"))) == 1
    losses = [row["loss"] for row in rows(run) if "loss" in row]
    assert losses[-1] < 0.9 * losses[0]
    predictions = json.loads((run / "eval" / "test-predictions.json").read_text())
    assert [entry["image_id"] for entry in predictions] == list(range(39, 46))
    assert len(list(run.glob("figures/overlays/*.png"))) == 7
    assert Run(run).summary()["test"]["readout"] == readout


@pytest.mark.parametrize("kind", ["soft", "hard", "random"])
def test_evaluate_repeats_the_best_validation_score(cli, tiny, tmp_path, kind):
    assert cli("train", kind, **tiny, out=tmp_path).code == 0
    best = max(row.get("val_cider", 0) for row in rows(tmp_path))
    scores = cli("evaluate", tmp_path, "--split", "val", "--json").json
    assert (scores["cider"], scores["split"], scores["images"], scores["beam"]) == (
        best,
        "val",
        6,
        3,
    )


def test_score_agrees_with_the_runs_own_scores(runs, toy):
    scores = captioning.score(runs / "soft" / "eval" / "test-predictions.json", toy)
    assert scores.items() <= Run(runs / "soft").summary()["test"].items()


@pytest.mark.parametrize("kind", ["soft", "hard"])
@pytest.mark.parametrize(
    "settings",
    [
        *({"score": name} for name in list(SCORES)[1:]),
        *({"window": name} for name in list(WINDOWS)[1:]),
        {"intra": True, "intra_score": "additive"},
        {"decoder": "xu"},
        {"project_cells": False, "project_word": False},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_every_kind_trains_saves_loads_and_draws(kind, settings, tiny, toy, tmp_path, monkeypatch):
    def overlay(caption, real=captioning.Caption.overlay):
        shown.append(caption)
        return real(caption)

    shown = []
    monkeypatch.setattr(captioning.Caption, "overlay", overlay)
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 1)
    captioning.train(
        Config(kind, **tiny | {"epochs": 1} | settings, train_images=8, out=str(tmp_path))
    )
    result = captioning.load(tmp_path, device="cpu", precision=settings.get("precision")).caption(
        toy / "scenes" / "0039.png"
    )
    assert (
        result.text
        == json.loads((tmp_path / "eval" / "test-predictions.json").read_text())[0]["caption"]
    )
    (drawn,) = tmp_path.glob("figures/overlays/*.png")
    # So short a run has much the same map for every word, which the pixels could not tell apart.
    close = 1e-2 if "precision" in settings else 1e-5
    np.testing.assert_allclose(shown[0].attention, result.attention, atol=close)
    # The maps' last bits depend on the size of the batch, which can move a pixel slightly.
    np.testing.assert_allclose(np.array(Image.open(drawn), int), result.overlay(), atol=6)


def test_the_paper_preset_trains(cli, tiny, tmp_path):
    small = tiny | {"embedding_size": 8, "attention_size": 8, "optimizer": "rmsprop", "lr": 1e-3}
    assert cli("train", "hard", preset="paper", **small, out=tmp_path).code == 0
    config = Run(tmp_path).settings()
    assert (config.estimator, config.reinforce_weight, config.expected_share) == (
        "paper",
        0.56,
        0.5,
    )
    assert (config.project_cells, config.hidden_size) == (False, 16)


def test_early_stopping_keeps_the_best_model(tiny, tmp_path, monkeypatch):
    ciders, kept = iter([1, 5, 4, 3]), []

    def scripted(tallies):
        kept.append(tmp_path.joinpath("model.safetensors").read_bytes() if kept else None)
        return {"cider": next(ciders), "bleu4": 0}

    monkeypatch.setattr(preparation, "summarise", scripted)
    summary = captioning.train(
        Config(**tiny | {"epochs": 9}, patience=2, train_images=4, out=str(tmp_path))
    )
    assert (summary["epochs"], summary["best_epoch"]) == (4, 2)
    assert kept[1] != kept[2] == (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("soft", "scenes-soft"),
        ("hard --data coco-1k --score dot --seed 1 --wandb off", "coco-1k-hard-dot-seed1"),
        ("hard --preset paper --batch_size=32", "scenes-hard-paper-batch-size32"),
        ("hard --estimator paper --intra=True", "scenes-hard-intra-paper-estimator"),
        ("none --intra=False --discount 1", "scenes-none"),
        ("soft --score additive --image-size 224 --no-intra", "scenes-soft"),
        ("none --preset paper", "scenes-none-paper"),
        ("hard --decoder xu --precision fp32", "scenes-hard-xu-fp32"),
    ],
)
def test_default_folders(line, name):
    assert planning.default_folder(planning.normalised(config_from(line.split()))) == Path(
        "runs", name
    )


def test_a_finished_run_is_never_overwritten(cli, runs, tiny):
    before = snapshot(runs / "soft")
    for again in (cli("train", "soft", **tiny, out=runs / "soft"), cli("resume", runs / "soft")):
        assert again.code == 0 and "already finished" in again.err
        assert "test split, 7 images, beam 3, expected read-out" in again.out
    other = cli("train", "soft", **tiny | {"lr": 0.5}, out=runs / "soft")
    assert other.code == 1 and "--lr: 0.02 there, 0.5 now" in other.err
    assert snapshot(runs / "soft") == before


def test_a_folder_of_other_files_is_left_alone(cli, tiny, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "is not a run" in cli("train", "soft", **tiny, out=tmp_path).err
    assert list(tmp_path.iterdir()) == [tmp_path / "thesis.tex"]


def test_one_process_at_a_time(cli, tiny, tmp_path):
    with Run(tmp_path).locked():
        assert "Another process" in cli("train", "soft", **tiny, out=tmp_path).err
    assert not snapshot(tmp_path)


def test_changed_photographs_are_noticed(cli, tiny, toy, tmp_path):
    settings = tiny | {
        "data": shutil.copytree(toy, tmp_path / "data"),
        "out": tmp_path / "run",
        "epochs": 1,
    }
    assert cli("train", "soft", **settings).code == 0
    picture(tmp_path / "data" / "scenes" / "0003.png")
    assert "photographs or captions have changed" in cli("train", "soft", **settings).err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": "no/such/place"}, "no/such/place does not exist"),
        ({"images": "nowhere"}, "nowhere is not a folder"),
        ({"epochs": 0}, "--epochs cannot be 0"),
        ({"lr": "nan"}, "--lr cannot be nan"),
        ({"samples": 1}, "--samples 1 is too few"),
        ({"estimator": "exact", "decoder": "xu"}, "only --decoder votes"),
        ({"score": "firm"}, "Choose from: additive"),
        ({"encoder": "resnet19"}, "timm.list_pretrained"),
        ({"window": "nowhere:Window"}, "cannot be imported"),
        ({"score": "json:JSONDecoder"}, "is not a Score"),
        ({"train_images": 99}, "asks for 99 images"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"intra": True, "intra_heads": 5}, "does not divide"),
        ({"max_words": 9999}, "from 1 to 1000"),
        ({"init": "nothing.safetensors"}, "nothing.safetensors does not exist"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(cli, tiny, tmp_path, settings, cause):
    outcome = cli("train", "hard", **tiny | settings, out=tmp_path / "run")
    assert outcome.code == 1 and cause in outcome.err
    assert not (tmp_path / "run").exists()


def test_a_nan_stops_training_and_spares_the_checkpoint(cli, tiny, tmp_path, monkeypatch):
    rate = loop.learning_rate
    monkeypatch.setattr(
        loop, "learning_rate", lambda c, step, n: float("nan") if step == 11 else rate(c, step, n)
    )
    outcome = cli("train", "soft", **tiny, out=tmp_path)
    assert outcome.code == 1 and "not finite at step 13" in outcome.err
    tensors, header = read_tensors(tmp_path / "last.safetensors", "checkpoint")
    assert header["progress"]["step"] == 9 and all(x.isfinite().all() for x in tensors.values())


@pytest.fixture
def own_data(tmp_path):
    """Twenty pictures with one caption each, and no word in two of them but the first two."""
    for n in range(20):
        picture(tmp_path / "own" / f"{n}.jpg", n)
        (tmp_path / "own" / f"{n}.txt").write_text(f"star a word{n}" + " long" * 200 * (n == 2))
    return tmp_path / "own"


def test_twenty_images_train_with_a_vocabulary_from_training_alone(cli, tiny, own_data, tmp_path):
    outcome = cli(
        "train", "soft", **tiny | {"data": own_data}, min_count=5000, out=tmp_path / "run"
    )
    assert outcome.code == 0 and "would empty the vocabulary" in outcome.err
    assert "Training captions cut at --max-words 20" in outcome.err
    words = captioning.load(tmp_path / "run").vocabulary.words
    assert sum(word.startswith("word") for word in words) == 16
    tested = json.loads((tmp_path / "run" / "eval" / "test-details.json").read_text())["images"]
    assert not any(image["references"][0].split()[2] in words for image in tested)


def test_fine_tuning_grows_the_vocabulary_and_keeps_shared_words(cli, runs, own_data, tmp_path):
    settings = {"data": own_data, "lr": 1e-12, "epochs": 1, "wandb": "off", "init": runs / "soft"}
    assert cli("train", "hard", **settings, out=tmp_path / "run").code == 0
    old, new = captioning.load(runs / "soft"), captioning.load(tmp_path / "run")
    assert set(new.vocabulary.words) > set(old.vocabulary.words) and new.seen > old.seen
    places = [new.vocabulary.words.index(word) for word in old.vocabulary.words]
    for name, weights in old.decoder.state_dict().items():
        found = new.decoder.state_dict()[name]
        torch.testing.assert_close(
            found[places] if name.startswith(("embedding", "output")) else found, weights
        )
    assert (
        "Leave out --score dot"
        in cli("train", "hard", **settings, score="dot", out=tmp_path / "no").err
    )


def test_the_best_preset_fine_tunes_a_demo_model_on_that_models_encoder():
    kept = planning.resolve(captioning.Config.from_preset("best", "soft", init="demo-soft"))
    assert (kept.encoder, kept.image_size, kept.grid) == ("dinov2-small", 224, 8)


def test_evaluating_on_other_data(cli, runs, toy, own_data, tmp_path):
    model = shutil.copy(runs / "soft" / "model.safetensors", tmp_path)
    fresh = cli("evaluate", model, "--json", data=own_data, split="all")
    assert fresh.json["images"] == 20 and "training images" not in fresh.err
    assert (
        "33 of these 46 images are training images"
        in cli("evaluate", model, data=toy, split="all").err
    )


def test_images_without_references_are_captioned_and_not_scored(
    cli, runs, toy, write_json, tmp_path
):
    info = write_json(
        "image_info.json", {"images": [{"id": 70 + n, "file_name": f"004{n}.png"} for n in (0, 1)]}
    )
    outcome = cli("evaluate", runs / "soft", "--json", data=info, images=toy, out=tmp_path / "out")
    assert "cider" not in outcome.json and "no references" in outcome.err
    (predictions,) = (tmp_path / "out").glob("*-predictions.json")
    assert [entry["image_id"] for entry in json.loads(predictions.read_text())] == [70, 71]


def test_other_decoding_leaves_the_runs_own_predictions(cli, runs, tmp_path):
    run = shutil.copytree(runs / "soft", tmp_path / "run")
    before = snapshot(run)
    assert cli("evaluate", run, "--json", beam=1, readout="argmax").json["readout"] == "argmax"
    assert before.items() < snapshot(run).items()


def test_no_evaluation_overwrites_the_runs_own_test_record(cli, runs, toy, tmp_path):
    run = shutil.copytree(runs / "soft", tmp_path / "run")
    for number in range(39, 46):
        picture(tmp_path / "other" / "scenes" / f"{number:04}.png", number)
    shutil.copy(runs / "hard" / "model.safetensors", run / "stranger.safetensors")
    before = snapshot(run)
    for model, settings in (
        (run, {"images": tmp_path / "other"}),
        (run, {"precision": "bf16"}),
        (run / "stranger.safetensors", {}),
        (runs / "hard", {"out": run / "eval"}),
    ):
        assert cli("evaluate", model, **settings).code == 0
        assert before.items() < snapshot(run).items()
    assert (run / "eval" / "other-test-scores.json").exists()


REPORT = "The heart is normal. No fluid. Air lies under one dome, at -5 cm. " + (
    "Bones look intact and every rib can be seen clearly from top to base."
)


def test_a_long_report_is_learnt_whole_with_its_stops(tiny, tmp_path):
    for n in range(14):
        picture(tmp_path / "own" / f"{n}.jpg", n)
        (tmp_path / "own" / f"{n}.txt").write_text(REPORT.replace(",", ""))
    settings = tiny | {"data": tmp_path / "own", "hidden_size": 64, "epochs": 12, "batch_size": 2}
    summary = captioning.train(captioning.Config(**settings, patience=12, out=tmp_path / "run"))
    result = captioning.load(summary["run"]).caption(tmp_path / "own" / "0.jpg")
    assert result.sentence == REPORT.replace(",", "") and len(result.attention) == 31
    assert summary["test"]["bleu4"] == pytest.approx(100)


def test_patience_counts_from_the_end_of_the_annealing(tiny, tmp_path, monkeypatch):
    scores = iter(range(90, 0, -10))  # each epoch is worse than the last
    monkeypatch.setattr(preparation, "summarise", lambda _: {"cider": next(scores), "bleu4": 0})
    settings = tiny | {"epochs": 8, "patience": 1, "train_images": 4}
    summary = captioning.train(captioning.Config("hard", **settings, anneal=0.5, out=tmp_path))
    assert (summary["best_epoch"], summary["epochs"]) == (4, 5)


def test_the_callers_random_numbers_are_left_alone(tiny, toy, tmp_path):
    before = torch.get_rng_state()
    captioning.train(captioning.Config("random", **tiny | {"epochs": 1}, out=tmp_path))
    captioning.evaluate(tmp_path)
    captioning.faithfulness(tmp_path, limit=1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "given", [{"beam": 2.5}, {"beam": "3"}, {"top": 1.5}, {"no_repeat": [2]}, {"readout": 3}]
)
def test_an_argument_of_the_wrong_type_is_named(runs, toy, given):
    with pytest.raises(captioning.CaptioningError, match="cannot be"):
        captioning.load(runs / "soft").caption(toy / "scenes" / "0040.png", **given)

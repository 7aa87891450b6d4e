"""What a fine-tuned run keeps of its starting model, and what it tells its user."""

import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard

import captioning
from captioning.config.settings import Source
from captioning.data.sources import load_dataset
from captioning.runs import models
from captioning.runs.folder import Run
from captioning.system.files import content_hash
from captioning.training import final_evaluation, loop
from captioning.training.planning import resolve
from captioning.training.recipe import DataStats, recipe
from tests.support import picture, rows


@pytest.fixture(autouse=True)
def no_overlays(monkeypatch):
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """Settings for a spreadsheet whose captions have a new word, and some of the old."""
    folder = tmp_path_factory.mktemp("own")
    for n in range(14):
        picture(folder / f"{n}.png", n)
    lines = (f"{n}.png,a {('red', 'blue', 'green')[n % 3]} circle of Joe's" for n in range(14))
    (folder / "captions.csv").write_text("\n".join(["image,caption", *lines]))
    return {"data": folder, "val_images": 4, "test_images": 4, "epochs": 2, "wandb": "off"}


def stop(cli, monkeypatch, method, **settings):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, method, interrupt)
        assert cli("train", "soft", **settings).code == 130


def test_the_starting_model_is_epoch_0_and_is_kept_if_training_does_harm(
    cli, runs, tiny, toy, tmp_path
):
    settings = tiny | {"lr": 50, "epochs": 1, "train_images": 8, "init": runs / "soft"}
    outcome = cli("train", "soft", **settings, out=tmp_path)
    summary, start = Run(tmp_path).summary(), Run(runs / "soft").summary()
    assert (summary["best_epoch"], summary["val_cider"]) == (0, start["val_cider"])
    assert summary["test"]["cider"] == start["test"]["cider"]
    assert "Keep the starting model" in outcome.out
    assert "7 test images can show a gain of roughly" in outcome.err
    before = captioning.load(runs / "soft").caption(toy / "scenes" / "0039.png").text
    assert f"before     {before}\n" in outcome.out


def test_a_model_of_the_same_kind_keeps_its_starting_models_read_out(runs, tmp_path):
    model = captioning.load(runs / "hard")
    model.settings = replace(model.settings, readout="marginal")
    model.save(start := tmp_path / "start.safetensors")
    configs = [captioning.Config(kind, init=start) for kind in ("hard", "soft")]
    configs.append(captioning.Config("hard", init=start, readout="argmax"))
    assert [resolve(config).readout for config in configs] == ["marginal", "expected", "argmax"]


@pytest.mark.parametrize("method", ["__init__", "_train_epoch"])
def test_a_stopped_run_does_not_depend_on_its_starting_model(
    cli, runs, own, tmp_path, monkeypatch, method
):
    start = shutil.copy(runs / "soft" / models.FILE, tmp_path / "start.safetensors")
    unbroken = captioning.train(captioning.Config(**own, init=start, out=tmp_path / "unbroken"))
    stop(cli, monkeypatch, method, **own, init=start, out=tmp_path / "run")
    if method == "__init__":
        shutil.copy(runs / "hard" / models.FILE, start)
        assert cli("resume", tmp_path / "run").code == 0
    else:
        start.unlink()
        assert cli("train", "soft", **own, init=start, out=tmp_path / "run").code == 0
    assert rows(tmp_path / "run") == rows(tmp_path / "unbroken")
    assert Run(tmp_path / "run").summary()["start"] == unbroken["start"]
    assert unbroken["start"]["model"] == content_hash(runs / "soft" / models.FILE)


def test_a_run_that_kept_no_copy_finishes_without_its_starting_model(
    cli, runs, own, tmp_path, monkeypatch
):
    start = shutil.copy(runs / "soft" / models.FILE, tmp_path / "start.safetensors")
    stop(cli, monkeypatch, "_train_epoch", **own, init=start, out=tmp_path / "run")
    start.unlink()
    Run(tmp_path / "run").start_file.unlink()
    outcome = cli("resume", tmp_path / "run")
    assert outcome.code == 0 and "leaves out the starting model's scores" in outcome.err
    assert captioning.load(tmp_path / "run").seen > captioning.load(runs / "soft").seen


def test_the_card_names_each_ancestor_and_its_terms(cli, runs, own, weights, tmp_path):
    assert cli("export", runs / "soft", tmp_path / "base", credit="Toy: <CC0>").code == 0
    first = {"init": tmp_path / "base", "encoder_weights": weights, "credit": "Ann: CC BY"}
    assert cli("train", "soft", **own, **first, out=tmp_path / "middle").code == 0
    assert cli("train", "soft", **own, init=tmp_path / "middle", out=tmp_path / "last").code == 0
    assert "add the data's credit" in cli("export", tmp_path / "last", tmp_path / "out").out
    card = ModelCard.load(tmp_path / "out" / "README.md").text
    assert "| Fine-tuned from | `middle`, which came from `base` |" in card
    assert "Ann: CC BY\n- `base` was trained on `toy`. Toy: \\<CC0\\>\n" in card
    assert tmp_path.name not in card
    photo = own["data"] / "0.png"
    result = captioning.load(tmp_path / "last").explain(photo, "a red circle of joe's")
    assert result.sentence == "A red circle of Joe's."


def test_a_card_has_no_scores_of_another_model(cli, runs, tmp_path):
    run = shutil.copytree(runs / "soft", tmp_path / "run")
    other = shutil.copy(runs / "hard" / models.FILE, run / "other.safetensors")
    assert cli("evaluate", other).code == 0
    for name, model in (("own", run), ("other", other)):
        assert cli("export", model, tmp_path / name).code == 0
    cider = Run(runs / "soft").summary()["test"]["cider"]
    assert f"CIDEr {cider:.1f}" in (tmp_path / "own" / "README.md").read_text()
    shutil.copy(other, run / models.FILE)
    assert cli("export", run, tmp_path / "replaced").code == 0
    for name in ("other", "replaced"):
        assert "CIDEr" not in (tmp_path / name / "README.md").read_text()


def test_few_photographs_suggest_init(cli, tiny, own, tmp_path):
    assert "--init demo-hard" in cli("train", "hard", **tiny | own, out=tmp_path).err


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a red circle", (3e-3, 50, 0.1)),
        ("a red circle number{}", (1e-3, 6, 0.3)),
        ("ein roter Kreis Nummer{}", (3e-3, 50, 0.3)),
    ],
)
def test_the_recipe_follows_the_wording(caption, expected, tmp_path):
    lines = (f"{n}.png,{caption.format(n)}" for n in range(50))
    (table := tmp_path / "captions.csv").write_text("\n".join(["image,caption", *lines]))
    data = DataStats.of(load_dataset(Source(data=table)), None, False, ["a", "red", "circle"])
    assert tuple(recipe(data)[name] for name in ("lr", "epochs", "dropout")) == expected


def test_a_demo_model_passes_on_its_terms(cli, tmp_path):
    assert "add the data's credit" not in cli("export", "demo-soft", tmp_path).out
    assert "Flickr8k" in models.read_model(tmp_path)[0].credit
    assert models.read_model("demo-soft")[0].no_repeat == 2

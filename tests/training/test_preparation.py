"""`captioning.prepare`, and a user's own loop on it."""

import pytest
import torch

import captioning
from captioning import CaptioningError, Config
from captioning.runs.folder import Run
from examples import own_loop
from tests.support import rows


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_the_documented_loop_learns_and_its_model_works_everywhere(
    cli, tiny, toy, tmp_path, monkeypatch, kind
):
    monkeypatch.chdir(tmp_path)
    setup = captioning.prepare(Config(kind, **tiny | {"wandb": "offline"}, out="unused"))
    before = setup.validate()["loss"]
    optimizer = torch.optim.Adam(setup.objective.parameters(), 1e-2)
    for epoch in range(3):
        for batch in setup.batches(epoch):
            assert all(layer.training for layer in setup.objective.modules())
            optimizer.zero_grad()
            (setup.objective(batch).total / batch.token_count).backward()
            optimizer.step()
        after = setup.validate()
    assert after["loss"] < 0.7 * before

    scores = captioning.evaluate(setup.model, "val")
    assert scores["cider"] == after["cider"] and captioning.faithfulness(setup.model, limit=1)
    assert not list(tmp_path.iterdir())
    setup.model.save("mine.safetensors")
    assert (
        cli("evaluate", "mine.safetensors", "--json", split="val").json["cider"] == after["cider"]
    )
    assert cli("caption", "mine.safetensors", toy / "scenes" / "0039.png").code == 0
    assert cli("export", "mine.safetensors", "shared").code == 0


def test_it_is_what_train_runs_on(tiny, tmp_path):
    """With no dropout and a rate too small to move a weight, `train` logs the untrained losses."""
    config = Config(**tiny | {"epochs": 1, "lr": 1e-12}, dropout=0, cell_dropout=0)
    setup = captioning.prepare(config)
    captioning.train(config.replace(out=tmp_path))
    assert not setup.settings.differences(Run(tmp_path).settings())
    batches = list(setup.batches(0))
    loss = sum(setup.objective(batch).total.item() for batch in batches)
    trained, validated = rows(tmp_path)[:2]
    assert loss / sum(batch.token_count for batch in batches) == pytest.approx(trained["loss"])
    assert setup.validate()["loss"] == pytest.approx(validated["val_loss"])


def test_an_epoch_has_each_image_of_its_split_once_in_a_new_order(tiny):
    setup = captioning.prepare(Config(**tiny))

    def ids(*arguments):
        return [image for batch in setup.batches(*arguments) for image in batch.ids]

    assert sorted(ids(0)) == sorted(ids(1)) == list(range(33)) and ids(0) == ids(0) != ids(1)
    assert sorted(ids(0, "val")) == list(range(33, 39))
    assert len(list(setup.batches(0))) == setup.steps_per_epoch
    with pytest.raises(CaptioningError, match="Choose from: train, val, test"):
        setup.batches(0, "dev")


def test_the_example_loop_learns(tiny, tmp_path, capsys):
    file = str(tmp_path / "own" / "model.safetensors")
    cider = own_loop.train(Config("hard", **tiny | {"hidden_size": 64}), 6, file)
    losses = [float(line.split()[4].strip(",")) for line in capsys.readouterr().out.splitlines()]
    assert losses[5] < 0.9 * losses[0] and cider == captioning.evaluate(file)["cider"]

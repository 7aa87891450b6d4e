import json

import pytest
from PIL import Image

import captioning
from captioning.config.settings import Source
from captioning.data.screening import usable_photos
from captioning.data.sources import load_dataset
from captioning.training import final_evaluation
from tools import demo, demo_internals


def test_demo_best_is_what_validation_chose_and_knows_its_training_images(
    tiny, tmp_path, monkeypatch
):
    small = {name: x for name, x in tiny.items() if name != "data"} | {"epochs": 1}
    monkeypatch.setattr(demo, "BEST", small)
    monkeypatch.setitem(demo.FURTHER, "wandb", "off")
    monkeypatch.setattr(demo, "TEST_IMAGES", 3)
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    monkeypatch.setattr(demo_internals.torch.nn.Module, "compile", lambda self: None)
    out = tmp_path / "out"
    out.mkdir()
    (out / "resnet18.safetensors").symlink_to(tiny["encoder_weights"])
    demo.main([tiny["data"]], ("best",), tmp_path / "runs", out)

    model = captioning.load(out / "demo-best.safetensors")
    scores = json.loads((out / "demo-best.json").read_text())
    best = max(scores["validation"], key=lambda row: row["cider"])
    assert len(scores["validation"]) == 9 and scores["test"]["images"] == 7
    assert model.settings.readout == scores["test"]["readout"] == best["readout"]
    trained = captioning.load(tmp_path / "runs" / f"demo-best-{best['stage']}").decoder.state_dict()
    assert all(x.equal(trained[k].half().float()) for k, x in model.decoder.state_dict().items())

    source = Source(data=tiny["data"])
    photo = usable_photos(load_dataset(source), ["train"], source)[0]
    (other := tmp_path / "other").mkdir()
    Image.open(photo.path).save(other / "copy.jpg", quality=95)
    (other / "copy.txt").write_text("a copy")
    copied = Source(data=str(other))
    assert not model.sketches
    assert model.has_learnt(usable_photos(load_dataset(copied), ["all"], copied)) == [True]


def test_demo_best_is_not_fine_tuned_on_data_that_its_file_would_not_remember(tmp_path):
    with pytest.raises(captioning.CaptioningError, match="--tune-also third is not among"):
        demo.main(["first", "second"], ("best",), tmp_path, tmp_path, ("second", "third"))

"""The tests of faithfulness, on toy models whose wiring gives the answers in closed form."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import captioning
from captioning import Config
from captioning.data.vocabulary import END, Vocabulary
from captioning.encoders.encoder import build_encoder
from captioning.extend import Decoder
from captioning.system.files import content_hash
from captioning.training.planning import resolve

HERE = "tests.evaluation.test_faithfulness"
A, DOG, CAT = 4, 5, 6
CELL, GAIN = 9, 8  # row 1 and column 1, of 8x8
GREY = 128 / 255


def cell_means():
    return torch.nn.AvgPool2d(4)


class Obeys(Decoder):
    """Looks at `CELL`, and says "a dog", the more surely the brighter it finds what it read."""

    def prepare(self, features, visible=None):
        brightness = features.flatten(1, -2).float()[..., :1] * 0.229 + 0.485 - GREY
        return super().prepare(features, visible)._replace(values=brightness)

    def evidence(self, memory, attention):
        return attention.context[..., 0]

    def step(self, memory, state, word, position, readout):
        bias = 30.0 * (torch.arange(64) == CELL)
        attention = self.attend(memory, state.hidden, position, readout, bias)
        evidence = GAIN * self.evidence(memory, attention)
        logits = torch.full((*word.shape, CAT + 1), -30.0)
        logits[..., A], logits[..., END] = -60.0 * (position != 0), -60.0 * (position != 2)
        logits[..., DOG], logits[..., CAT] = (x - 60.0 * (position != 1) for x in (evidence, 0))
        return state, logits, attention


class Ignores(Obeys):
    """Shows the same map, and takes its word from the whole picture."""

    def evidence(self, memory, attention):
        return memory.values.mean(1)


@pytest.fixture(scope="module")
def bright(tmp_path_factory):
    """Pictures whose every cell is brighter than grey."""
    folder, rng = tmp_path_factory.mktemp("bright"), np.random.default_rng(0)
    for n in range(12):
        cells = rng.integers(160, 256, (8, 8), np.uint8)
        Image.fromarray(cells.repeat(4, 0).repeat(4, 1)).save(folder / f"{n}_x.png")
    rows = "".join(f"{n}_x.png,a dog\n" for n in range(12))
    (folder / "captions.csv").write_text("image,caption\n" + rows)
    return folder


def wired(decoder, data):
    parts = {"decoder": f"{HERE}:{decoder}", "encoder": f"{HERE}:cell_means"}
    config = Config("none", **parts, data=str(data), image_size=32, beam=1, precision="fp32")
    settings = resolve(config)
    encoder = build_encoder(settings, torch.device("cpu"), "fp32")
    return captioning.Captioner(settings, Vocabulary(["a", "dog", "cat"]), encoder)


@pytest.fixture
def saved(bright, tmp_path):
    wired("Obeys", bright).save(tmp_path / "obeys.safetensors")
    return tmp_path / "obeys.safetensors", "--trust", "--split", "all"


def log_prob_of_dog(folder, where):
    """In each picture, from the mean brightness of these pixels."""
    pictures = (np.asarray(Image.open(file)) for file in folder.glob("*.png"))
    return -np.logaddexp(0, [-GAIN * (x[where].mean() / 255 - GREY) for x in pictures])


def test_a_model_that_obeys_its_map_is_found_faithful(cli, saved, bright):
    found = cli("faithfulness", *saved, "--json").json
    lost = log_prob_of_dog(bright, np.s_[4, 4]).mean() - math.log(0.5)
    assert found["words"] == 24
    assert found["deletion"]["attention"] == pytest.approx(lost, abs=1e-3)
    assert found["deletion"]["gradient"] == pytest.approx(lost, abs=1e-3)
    assert found["deletion"]["random"] < lost / 3
    tests = found["kinds"]["object"]
    assert tests["deletion_curve"]["attention"]["mean"] == pytest.approx([0, *[lost] * 4], abs=1e-3)
    assert tests["insertion_curve"]["attention"]["mean"] == pytest.approx(
        [lost, *[0] * 4], abs=1e-3
    )
    uniform = log_prob_of_dog(bright, np.s_[4, 4]) - log_prob_of_dog(bright, np.s_[:])
    assert tests["replaced_map"]["uniform"]["mean"] == pytest.approx(uniform.mean(), abs=1e-4)
    assert tests["box"]["outside"]["mean"] < 1e-6 and tests["box"]["area"]["mean"] == 1 / 64
    assert tests["swapped"]["first_state"]["mean"] == pytest.approx(0, abs=1e-6)
    assert tests["swapped"]["cells"]["margin"] > 0.01  # they are another picture's
    probability = np.exp(log_prob_of_dog(bright, np.s_[4, 4])).mean()
    assert sum(x["mean"] for x in tests["sources"].values()) == pytest.approx(probability, abs=1e-4)
    assert found["kinds"]["other"]["deletion"]["attention"]["mean"] == pytest.approx(0, abs=1e-6)
    assert "show pixels that matter" in found["conclusions"][0]
    record = json.loads((saved[0].parent / "eval" / "all-faithfulness.json").read_text())
    assert (record["deletion"], record["model"]) == (found["deletion"], content_hash(saved[0]))


def test_a_model_that_ignores_its_map_is_found_no_better_than_random(bright):
    found = captioning.faithfulness(wired("Ignores", bright), "all")
    tests, said = found["kinds"]["object"], " ".join(found["conclusions"])
    advantage = tests["attention_over"]["random"]
    assert abs(advantage["mean"]) < advantage["margin"] < found["deletion"]["random"]
    assert all(x["mean"] == 0 for x in tests["replaced_map"].values())
    assert "not clearly beat chance" in said and "may not use its map" in said
    assert "Do not read a map as all" in said


@pytest.mark.parametrize("every", [0, 32])
def test_integrated_gradients_can_be_left_out(cli, saved, every):
    found = cli("faithfulness", *saved, "--json", limit=2, integrated_every=every).json
    compared = found["kinds"]["object"]["agreement"].keys()
    assert compared == {"gradient", "occlusion"} | ({"integrated-gradients"} if every else set())


def test_the_table_is_printed_for_a_trained_model_and_a_single_image(cli, runs, tmp_path):
    outcome = cli("faithfulness", runs / "hard", limit=1, out=tmp_path)
    assert outcome.code == 0 and "1 images" in outcome.out and "Raise --limit" in outcome.out
    assert "--limit cannot be 0" in cli("faithfulness", runs / "hard", limit=0).err


def test_the_arrays_and_the_table_by_word(cli, saved, bright, tmp_path):
    assert cli("evaluate", *saved, arrays=tmp_path / "new" / "maps.npz").code == 0
    arrays = np.load(tmp_path / "new" / "maps.npz")
    assert arrays["words"].tolist() == [["a", "dog"]] * 12 and set(arrays["lengths"]) == {2}
    predictions = json.loads((tmp_path / "eval" / "all-predictions.json").read_text())
    assert arrays["image_ids"].tolist() == [row["image_id"] for row in predictions]
    assert arrays["attention"][:, :, 1, 1] == pytest.approx(1)
    own = log_prob_of_dog(bright, np.s_[4, 4])
    assert np.sort(arrays["word_log_probs"][:, 1]) == pytest.approx(np.sort(own), abs=1e-3)
    _, dog = csv.DictReader((tmp_path / "eval" / "all-words.csv").read_text().splitlines())
    assert (dog["word"], dog["count"], float(dog["entropy"])) == ("dog", "12", 0)
    lost = own - log_prob_of_dog(bright, np.s_[:])
    assert float(dog["faithfulness"]) == pytest.approx(lost.mean(), abs=1e-3)


def test_the_marginal_is_set_against_the_marginal_of_a_uniform_map(runs, tmp_path):
    captioning.evaluate(runs / "hard", readout="marginal", out=tmp_path)
    model, lost = captioning.load(runs / "hard"), []
    for image in json.loads((tmp_path / "test-marginal-details.json").read_text())["images"]:
        words = image["words"]
        own, uniform = (
            model.explain(image["path"], " ".join(words), readout="marginal", attention=maps)
            for maps in (None, np.full((len(words), 3, 3), 1 / 9))
        )
        lost += list(own.word_log_probs - uniform.word_log_probs)
    rows = csv.DictReader((tmp_path / "test-marginal-words.csv").read_text().splitlines())
    total = sum(int(row["count"]) * float(row["faithfulness"]) for row in rows)
    assert total == pytest.approx(sum(lost), abs=0.01)
    assert captioning.faithfulness(model, readout="marginal", limit=1)["readout"] == "marginal"


def entities(folder, annotation):
    for name in ("Sentences", "Annotations"):
        (folder / name).mkdir(parents=True)
    (folder / "Sentences" / "3.txt").write_text(
        "[/EN#1/animals\xa0A dog] , near [/EN#2/people/other a man] on [/EN#3/scene grass] .\n",
        encoding="utf-8",
    )
    (folder / "Annotations" / "3.xml").write_text(annotation)
    return folder


def thing(entity, *box):
    corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in corners)
    return f"<object><name>{entity}</name><bndbox>{inner}</bndbox></object>"


def test_phrases_score_the_mass_in_their_boxes(cli, saved, tmp_path):
    things = thing(1, 1, 1, 200, 100) + thing(2, 201, 1, 400, 200)
    things += "<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object>"
    size = "<size><width>400</width><height>200</height></size>"
    folder = entities(tmp_path / "entities", f"<annotation>{size}{things}</annotation>")
    found = cli("evaluate", *saved, "--json", phrases=folder).json["phrase_grounding"]
    assert (found["images"], found["phrases"]) == (1, 2)
    for kind, expected in {"animals": [1, 0.25, 0.25], "people": [0, 0.5, 0.5]}.items():
        figures = [found["by_kind"][kind][name] for name in ("correctness", "uniform", "centre")]
        assert figures == pytest.approx(expected, abs=1e-6)


def test_a_bad_folder_of_phrases_is_explained(cli, saved, tmp_path):
    assert "Sentences/*.txt" in cli("evaluate", *saved, phrases=tmp_path).err
    assert "3.xml" in cli("evaluate", *saved, phrases=entities(tmp_path / "cut", "<annot")).err

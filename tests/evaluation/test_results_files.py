"""Results as other people's scripts save them score as the plain file does, or are refused."""

import json

import pytest

import captioning
from captioning import CaptioningError
from tests.evaluation.test_scoring import REFERENCES, RESULTS, annotations, cider, entries

WITH_SCORES = {str(x["image_id"]): x | {"CIDEr": 1.5} for x in entries()}
FILES = {
    "settings.json": {"model": "my best one", "id": "run 7", "split": "val", "out": RESULTS},
    "beside the truth.json": {"references": REFERENCES, "predictions": RESULTS},
    "scores.json": {"overall": {"Bleu_1": 0.5, "CIDEr": 1.5}, "imgToEval": WITH_SCORES},
    "cut.json": [entry | {"cut": True} for entry in entries()],
    "repeats.json": entries() + entries()[:2],
    "html.json": {n: f"<p>{text}</p>" for n, text in RESULTS.items()},
    "words.json": {7: ["a", "red", "bus"], 8: RESULTS[8], 9: ["a", "cat", "sleeps"]},
    "map.yaml": "p7.jpg: a red\n  bus\np8.jpg: 'two cats play'\np9.jpg: >\n  a cat sleeps\n",
    "list.yml": "".join(f"- image_id: {n}\n  caption: {x}\n" for n, x in RESULTS.items()),
}


@pytest.fixture
def score(tmp_path, write_json):
    def run(name, content, references=None):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        references = references or write_json("truth.json", annotations(REFERENCES))
        return captioning.score(tmp_path / name, references)["cider"]

    return run


@pytest.mark.parametrize("name", FILES)
def test_shapes(score, name):
    assert score(name, FILES[name]) == pytest.approx(cider(RESULTS, REFERENCES))


def test_a_padded_id_in_yaml_is_not_octal(score, write_json):
    references = write_json("a.json", {"010.jpg": "a red bus", "8.jpg": "two dogs play"})
    assert score("a.yaml", "010: a red bus\n8: two dogs play\n", references) == pytest.approx(750)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {n: [4, 17, 9, 0] for n in RESULTS}, "word numbers"),
        ("a.json", dict.fromkeys(RESULTS, "4 17 9 0"), "word numbers"),
        ("a.csv", 'image,caption\np7.jpg,"tensor([4, 17, 9])"', "word numbers"),
        ("a.yaml", "p7.jpg: a bus\np7.jpg: a car\n", "p7.jpg has two captions"),
        ("a.yaml", "p7.jpg: [a bus\n", "not valid YAML"),
        ("a.yaml", "p7.jpg: &x a bus\np8.jpg: *x\n", "line 2: YAML aliases"),
        ("a.yaml", "[" * 50, "limit of 32 levels"),
        ("a.txt", "a red bus\ntwo cats play\n", "does not say which image"),
    ],
    ids=range(8),
)
def test_refusals(score, name, content, message):
    with pytest.raises(CaptioningError, match=f"{name}.*{message}") as refusal:
        score(name, content)
    assert "--delimiter" not in str(refusal.value)


def test_bare_lines_follow_the_list_of_images_in_a_folder(score, tmp_path):
    (folder := tmp_path / "data").mkdir()
    order = [9, 7, 8]
    for split, numbers in {"val": [1, 2, 3], "test": order, "train": [4]}.items():
        (folder / f"{split}_images.txt").write_text("\n".join(f"{n}.jpg" for n in numbers))
        lines = (REFERENCES.get(n, ["some other thing"])[0] for n in numbers)
        (folder / f"{split}.en").write_text("\n".join(lines))
    text = "".join(f"{RESULTS[n]}\n" for n in order)
    expected = pytest.approx(cider(RESULTS, {n: own[:1] for n, own in REFERENCES.items()}))
    assert score("test.out", text, folder) == expected
    assert score("model.out", text, folder / "test_images.txt") == expected
    with pytest.raises(CaptioningError, match=r"has 3 lines.*3 test.*3 val"):
        score("model.out", text, folder)


def test_scores_by_image_replace_their_own_file_and_no_other(write_json, tmp_path):
    files = write_json("a.json", RESULTS), write_json("b.json", annotations(REFERENCES))
    (theirs := tmp_path / "theirs.csv").write_text("name,age\n")
    for _ in range(2):
        captioning.score(*files, per_image=tmp_path / "ours.csv")
    with pytest.raises(CaptioningError, match=r"theirs\.csv"):
        captioning.score(*files, per_image=theirs)
    assert theirs.read_text() == "name,age\n"

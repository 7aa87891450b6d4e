"""Other programs' results, in their shapes and with their habits."""

import csv
import json

import pytest
from pycocoevalcap.cider.cider import Cider

import captioning
from captioning.runs.folder import Run
from tests.support import picture

REFERENCES = {
    7: ["a red bus stops", "the bus is red"],
    8: ["two dogs play"],
    9: ["a cat sleeps here"],
}
RESULTS = {7: "a red bus", 8: "two cats play", 9: "a cat sleeps"}


def cider(results, references):
    return 100 * Cider().compute_score(references, {k: [x] for k, x in results.items()})[0]


def entries(key="image_id", form="{}"):
    return [{key: form.format(n), "caption": text} for n, text in RESULTS.items()]


def annotations(references, wrap="{}"):
    return [
        {"image": f"val/p{n}.jpg", "image_id": n, "caption": [wrap.format(x) for x in texts]}
        for n, texts in references.items()
    ]


SHAPES = {
    "lines": "\n".join(map(json.dumps, entries())),
    "wrapped": json.dumps({"info": {}, "annotations": entries()}),
    "by file name": json.dumps(entries(form="p{}.jpg")),
    "by another machine's path": json.dumps(entries("image", "C:\\photos\\p{}.jpg")),
    "without suffix": json.dumps(entries(form="p{}")),
    "a mapping": json.dumps({f"p{n}.jpg": [text] for n, text in RESULTS.items()}),
    "a table": "image,caption\n" + "".join(f"p{n}.jpg,{text}\n" for n, text in RESULTS.items()),
    "fenced": f"```json\n{json.dumps(entries())}\n```",
}


@pytest.mark.parametrize("text", SHAPES.values(), ids=SHAPES)
def test_shapes(write_json, tmp_path, text):
    (tmp_path / "results").write_text(text)
    scores = captioning.score(tmp_path / "results", write_json("a.json", annotations(REFERENCES)))
    assert scores["cider"] == pytest.approx(cider(RESULTS, REFERENCES))


def test_a_name_that_could_be_two_images_is_refused(write_json):
    references = write_json("a.json", {"x/1.jpg": "a dog", "y/1.jpg": "a cat"})
    with pytest.raises(captioning.CaptioningError, match="could be several"):
        captioning.score(write_json("b.json", {"1.jpg": "a dog"}), references)


@pytest.mark.parametrize("wrap", ["startseq {} endseq", "<start>{}.<end>", "<s> {} </s><pad><pad>"])
def test_markers_are_not_words(cli, write_json, wrap):
    results = write_json("b.json", {n: wrap.format(text) for n, text in RESULTS.items()})
    outcome = cli(
        "score", results, "--json", references=write_json("a.json", annotations(REFERENCES, wrap))
    )
    assert outcome.json["cider"] == pytest.approx(cider(RESULTS, REFERENCES))
    assert "are not words" in outcome.err


CHINESE = {7: ["一辆 红色 的 汽车"], 8: ["两只 小狗 在 玩耍"], 9: ["一只 小猫 在 睡觉"]}


def test_segmented_chinese_is_scored_by_word_unless_asked(cli, write_json):
    results = {7: "一辆 蓝色 的 汽车", 8: "两只 小猫 在 玩耍", 9: "一只 小猫"}
    line = [
        "score",
        write_json("b.json", results),
        "--references",
        write_json("a.json", annotations(CHINESE)),
        "--json",
    ]
    words, characters = cli(*line), cli(*line, tokenizer="characters")
    assert words.json["cider"] == pytest.approx(cider(results, CHINESE))
    assert "Tokenizer: segmented" in words.err and "Tokenizer: characters" in characters.err

    def split(text):
        return " ".join(text.replace(" ", ""))

    expected = cider(
        {n: split(x) for n, x in results.items()}, {n: [split(x[0])] for n, x in CHINESE.items()}
    )
    assert characters.json["cider"] == pytest.approx(expected)


def test_a_model_keeps_its_tokenizer(tiny, write_json, tmp_path):
    for n in range(30):
        picture(tmp_path / f"{n}.jpg", n)
    data = write_json("a.json", {f"{n}.jpg": CHINESE[7 + n % 3] for n in range(30)})
    summary = captioning.train(captioning.Config(**tiny | {"data": data}, out=tmp_path / "run"))
    run = Run(tmp_path / "run")
    assert run.settings().tokenizer == "segmented"
    assert captioning.load(run.folder).explain(tmp_path / "0.jpg", "一只 小猫").text == "一只 小猫"
    again = captioning.score(run.evaluations / "test-predictions.json", data)
    assert again["bleu1"] == summary["test"]["bleu1"] > 0


LINES = {
    "results": ["a dog runs, and jumps", "", "2 cats sleep on a sofa", "a man rides a horse"],
    "references": ["a dog runs far", "a red bus", "2 cats sleep", "one man, on a horse"],
}


def test_bare_lines_go_line_for_line(cli, tmp_path):
    for name, lines in LINES.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(lines) + "\n")
    line = ["score", tmp_path / "results.txt", "--references", tmp_path / "references.txt"]
    results, references = ([x.replace(",", "") for x in lines] for lines in LINES.values())
    expected = cider(dict(enumerate(results)), {n: [x] for n, x in enumerate(references)})
    assert cli(*line, "--json").json["cider"] == pytest.approx(expected)
    (tmp_path / "results.txt").write_text("\n".join(LINES["results"][:3]))
    assert "has 3 lines and" in cli(*line).err


def test_each_image_has_the_reference_scorers_cider(cli, write_json, runs, tmp_path):
    table = tmp_path / "images.csv"
    references = write_json("a.json", annotations(REFERENCES))
    captioning.score(write_json("b.json", RESULTS), references, per_image=table)
    expected = Cider().compute_score(REFERENCES, {n: [text] for n, text in RESULTS.items()})[1]
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["image_id"], row["caption"]) for row in rows] == [
        (f"val/p{n}.jpg", text) for n, text in RESULTS.items()
    ]
    assert [float(row["cider"]) for row in rows] == pytest.approx(100 * expected)
    scores = cli("evaluate", runs / "soft", "--json", out=tmp_path, per_image=table).json
    own = [float(row["cider"]) for row in csv.DictReader(table.read_text().splitlines())]
    assert len(own) == 7 and sum(own) / 7 == pytest.approx(scores["cider"])


def test_spaced_stops_are_words_under_spaces_alone(write_json):
    references = {0: ["heart is normal . no fluid ."], 1: ["lungs are clear ."], 2: ["no change"]}
    results = {0: "heart is large . no fluid .", 1: "lungs are clear", 2: "no air ."}
    files = write_json("b.json", results), write_json("a.json", annotations(references))
    spaced = captioning.score(*files, tokenizer="spaces")["cider"]
    assert spaced == pytest.approx(cider(results, references)) != captioning.score(*files)["cider"]


def test_meteor_is_left_out_for_other_scripts(cli, write_json, monkeypatch):
    monkeypatch.delenv("CAPTIONING_METEOR")
    references = write_json("a.json", annotations({0: ["كلب يركض"], 1: ["एक लड़की"]}))
    outcome = cli(
        "score", write_json("b.json", {0: "امرأة", 1: "घर"}), "--json", references=references
    )
    assert "meteor" not in outcome.json and "METEOR is left out: it is for English" in outcome.err


def test_no_meteor_leaves_java_alone(cli, runs, toy, tmp_path, monkeypatch):
    monkeypatch.delenv("CAPTIONING_METEOR")
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "java").write_text("#!/bin/sh\necho 0.25\n")
    (tmp_path / "java").chmod(0o755)
    for line in (
        ["evaluate", runs / "soft", "--out", tmp_path, "--json"],
        ["score", tmp_path / "test-predictions.json", "--references", toy, "--json"],
    ):
        assert cli(*line).json["meteor"] == 25
        assert "meteor" not in cli(*line, "--no-meteor").json


def test_results_whose_captions_are_all_empty_are_refused(write_json):
    results = write_json("r.json", [{"image_id": n, "caption": ""} for n in (1, 2)])
    truths = write_json("t.json", [{"image_id": n, "caption": "a dog runs"} for n in (1, 2)])
    with pytest.raises(captioning.CaptioningError, match="json: every caption is empty"):
        captioning.score(results, truths)

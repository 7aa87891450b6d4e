"""The right fields are chosen in any container, or else the reader says that it is in doubt."""

import csv
import io
import json
import random
import shutil
import zipfile

import openpyxl
import pyarrow.feather
import pyarrow.parquet
import pytest

import captioning
from captioning import CaptioningError
from captioning.cli.caption import COLUMNS, as_csv
from tests.data.test_readers import load, table
from tests.data.test_shards import write_tar
from tests.support import jpeg, picture

ANIMALS = ("ant", "bee", "cow", "doe", "eel", "fox")
TRUTH = {f"{x}.jpg": [f"a {x} in a field", f"one {x} at rest"] for x in ANIMALS}
PAIRS = [(name, caption) for name, captions in TRUTH.items() for caption in captions]
GUESSES = {f"{x}.jpg": f"a {x} in the sun" for x in ANIMALS}


@pytest.fixture
def home(tmp_path):
    for seed, name in enumerate(TRUTH):
        picture(tmp_path / "set" / "images" / name, seed, (8, 8))
    return tmp_path / "set"


def found(path, **settings):
    examples = load(path, **settings).examples
    return {example.path and example.path.name: example.captions for example in examples}


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def label_studio(name, texts):
    def work(texts, **more):
        return {"result": [{"value": {"text": texts}, "type": "textarea"}], **more}

    return {
        "annotations": [work(texts), work(["not this one"], was_cancelled=True)],
        "predictions": [work(["a machine wrote this"])],
        "data": {"captioning": f"/data/upload/3/0a1b2c3d-{name}"},
    }


ROWS = [{"file": name, "line": text} for name, text in PAIRS]
LAYOUTS = {
    "Label Studio": [label_studio(*item) for item in TRUTH.items()],
    "beside four notes": {"name": "My set", "version": 2, "path": "x", "items": ROWS},
    "wrapped, with bare names": {"v": 1, "items": [{"name": n[:3], "desc": c} for n, c in PAIRS]},
    "twice wrapped": {"info": {"title": "My set"}, "dataset": {"items": ROWS}},
    "a wrapped mapping": {"made": "in May", "by": "me", "captions": TRUTH},
    "albums": [{"day": 1, "photos": ROWS[:6]}, {"day": 2, "photos": ROWS[6:]}],
    "prompts": [{"img": n, "prompt": f"Describe {n[:3]}.", "answer": c} for n, c in PAIRS],
    "questions": [{"img": n, "text": "What is this?", "label": c} for n, c in PAIRS],
    "all references in each row": [{"image": n, "references": TRUTH[n]} for n, _ in PAIRS],
    "beside a model's": [{"image": n, "generated": "a b", "gt": c} for n, c in PAIRS],
    "an address too": [{"url": f"http://x/{n}", "f": n, "text": c} for n, c in PAIRS],
    "pairs": PAIRS,
    "pandas, split": {"columns": ["text", "file"], "data": [pair[::-1] for pair in PAIRS]},
    "a name typed twice": "{" + ",".join(f'"{n}": "{c}"' for n, c in PAIRS) + "}",
    "a mapping on each line": "\n".join(json.dumps({n: x}) for n, x in TRUTH.items()),
    "COCO with other keys": {
        "images": [{"id": i, "path": name} for i, name in enumerate(TRUTH)],
        "captions": [{"image_id": i // 2, "text": c} for i, (_, c) in enumerate(PAIRS)],
    },
    "joined by bars": table([(n, " | ".join(x)) for n, x in TRUTH.items()]),
    "numbered columns": table([(n, *x) for n, x in TRUTH.items()], ("Bild", "Satz 1", "Satz 2")),
    "marked phrases": table([(n, c.replace("a field", "[/EN#3/scene a field]")) for n, c in PAIRS]),
    "a subset that is no split": table([(*p, "farm") for p in PAIRS], ("image", "text", "subset")),
}


@pytest.mark.parametrize("content", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(home, content):
    assert found(saved(home / "data.txt", content)) == TRUTH


def test_flags_take_paths(home):
    rows = [{"a": {"b": n, "c": "x.jpg"}, "d": [{"e": c, "f": "no, not"}]} for n, c in PAIRS]
    path = saved(home / "data.json", {"mine": rows, "other": [{"file": "x.jpg", "text": "a b"}]})
    with pytest.raises(CaptioningError, match=r"mine\.a\.b.*--image-column"):
        load(saved(home / "one.json", {"mine": rows, "more": rows}))
    assert found(path, caption_column="mine.d.e", image_column="mine.a.b") == TRUTH
    path = saved(home / "data.json", {"mine": rows, "note": "a b"})
    for start in ("", "mine."):
        assert found(path, caption_column=f"{start}d.e", image_column=f"{start}a.b") == TRUTH


def test_commands_say_what_they_read(cli, home, tmp_path):
    data = saved(home / "data.json", LAYOUTS["Label Studio"])
    results = saved(tmp_path / "r.csv", table(GUESSES.items(), ("file", "pred")))
    said = "images from 'data.captioning', captions from 'annotations.result.value.text'"
    scored = cli("score", results, references=data)
    for outcome in (cli("data", data), scored):
        assert said in outcome.err and "ant.jpg: a ant in a field" in outcome.err
    assert "results from 'pred'" in scored.err and "ant.jpg: a ant in the sun" in scored.err


@pytest.mark.parametrize(
    ("content", "doubt", "remedy"),
    [
        (
            table([(*p, "To do") for p in PAIRS], ("image", "words", "caption")),
            "6 of its 6 images share 'To do'",
            {"caption_column": "words"},
        ),
        (
            table([(n[:3], c, "logo.png") for n, c in PAIRS], ("key", "text", "image")),
            "12 rows name only 1 images",
            {"image_column": "key"},
        ),
        (
            table([(n[:3], c, f"View of {c}") for n, c in PAIRS], ("uid", "text", "image")),
            "no photograph was found",
            {"image_column": "uid"},
        ),
        (
            table(
                [(n, f"<answer>{c}</answer>", c) for n, c in PAIRS], ("image", "caption", "plain")
            ),
            "markup would count as words",
            {"caption_column": "plain"},
        ),
        (
            table([(n, "; ".join(x)) for n, x in TRUTH.items()]),
            "parts joined by ';'",
            {"caption_separator": ";"},
        ),
        (
            table([(*p, "fold 1") for p in PAIRS], ("image", "caption", "split")),
            "'fold 1' is not a split",
            {"split_column": "none"},
        ),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(cli, home, content, doubt, remedy):
    said = cli("data", path := saved(home / "data.csv", content)).err
    assert doubt in said and f"--{next(iter(remedy))}".replace("_", "-") in said
    outcome = cli("data", path, **remedy)
    assert outcome.code == 0 and "Warning" not in outcome.err
    assert found(path, **remedy) == TRUTH


def test_captions_with_bars_can_be_kept_whole(home):
    path = saved(home / "data.csv", LAYOUTS["joined by bars"])
    assert found(path, caption_separator="none") == {n: [" | ".join(x)] for n, x in TRUTH.items()}


@pytest.mark.parametrize(
    "text",
    [
        "image, caption\nant.jpg, a rope, 1,5 m long\nbee.jpg, a bee\n",
        "image,caption,notes\nant.jpg,a rope, 1,5 m long\nbee.jpg,a bee\n",
        "image,caption,\nant.jpg,a rope, 1,5 m long\nbee.jpg,a bee,\n",
        "image,caption,rating\nant.jpg,a rope, 1,5 m long,4\nbee.jpg,a bee,3\n",
    ],
)
def test_an_unquoted_decimal_comma_is_kept(home, text):
    assert found(saved(home / "data.csv", text))["ant.jpg"] == ["a rope, 1,5 m long"]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("4100", "val2017/000000004100.jpg"),
        (4100.0, "COCO_val2014_000000004100.jpg"),
        ("COCO_val2014_000000004100.jpg", "000000004100.jpg"),
        ("/data/upload/1/0a1b2c3d-my_cat.jpg", "images/my cat.jpg"),
        ("/data/local-files/?d=my%20cat.jpg", "my cat.jpg"),
        ("17", "17_front.png"),
    ],
)
def test_photographs_are_found_by_convention(tmp_path, name, file):
    picture(tmp_path / file)
    picture(tmp_path / "41000.jpg")
    data = saved(tmp_path / "a.json", [{"image_id": name, "caption": "a cat"}])
    assert [example.path for example in load(data).examples] == [tmp_path / file]


def test_one_missing_photograph_gets_no_stand_in(home):
    (home / "images" / "ant.jpg").rename(home / "images" / "ant.png")
    assert found(saved(home / "data.json", TRUTH))[None] == TRUTH["ant.jpg"]


SPLITS = dict(zip(TRUTH, ["train", "train", "train", "val", "test", "test"], strict=True))


@pytest.mark.parametrize("way", ["names", "disk", "lists", "column", "files"])
def test_splits_are_found_wherever_they_are_kept(tmp_path, way):
    for name, split in SPLITS.items():
        picture(tmp_path / ("images" if way in ("lists", "column") else split) / name, size=(8, 8))
    rows = [(f"{SPLITS[n]}/{n}" if way == "names" else n, c) for n, c in PAIRS]
    if way == "column":
        rows = [(n, c, SPLITS[n].upper()) for n, c in PAIRS]
    for split in set(SPLITS.values()):
        own = [row for row in PAIRS if SPLITS[row[0]] == split]
        if way == "lists":
            saved(tmp_path / f"{split}.txt", "\n".join(name for name, _ in own))
        if way == "files":
            saved(tmp_path / split / "notes.csv", table(own))
    if way != "files":
        saved(tmp_path / "data.csv", table(rows, ("image", "caption", "Teil")[: len(rows[0])]))
    assert {e.path.name: e.split for e in load(tmp_path).examples} == SPLITS


def test_captions_in_a_sister_folder(home):
    for name, captions in TRUTH.items():
        picture(home / "masks" / name.replace("jpg", "png"))
        saved(home / "text" / name.replace("jpg", "txt"), "\n".join(captions))
        saved(home / "labels" / name.replace("jpg", "txt"), "0 0.5 0.5 0.1 0.1")
    saved(home / "classes.txt", "1 ant\n2 bee")
    assert found(home) == found(home / "text", images=home / "images") == TRUTH
    shutil.copytree(home / "text", home / "german")
    assert found(home, caption_column="german") == TRUTH


def test_captions_in_a_sister_folder_of_another_shape(home):
    for name, captions in TRUTH.items():
        saved(home / "text" / f"class {name[0]}" / f"{name}.txt", "\n".join(captions))
    assert found(home) == TRUTH


def test_split_folders_may_use_the_same_names(tmp_path):
    for split in ("train", "val", "test"):
        picture(tmp_path / split / "images" / "1.jpg", size=(8, 8))
        saved(tmp_path / split / "notes.csv", table([("1.jpg", "a dog")]))
    assert [e.path.parts[-3] == e.split for e in load(tmp_path).examples] == [True] * 3


def test_a_row_of_several_images_and_captions_is_doubted(home, caplog):
    load(saved(home / "a.json", [{"images": [*GUESSES], "captions": [*GUESSES.values()]}]))
    assert "as many images as captions" in caplog.text


def test_zips(home, tmp_path):
    saved(home / "data.json", TRUTH)
    whole = shutil.make_archive(tmp_path / "whole", "zip", tmp_path, "set")
    photos = shutil.make_archive(home / "photos", "zip", home / "images")
    shutil.rmtree(home / "images")
    assert found(whole) == found(home) == found(home / "data.json", images=photos) == TRUTH
    with zipfile.ZipFile(photos, "a") as archive:
        archive.writestr("../../../outside.jpg", b"x")
    unpacked = load(home, cache=tmp_path / "cache").examples[0].path
    assert [path.parent for path in tmp_path.rglob("outside.jpg")] == [unpacked.parent]
    content = unpacked.read_bytes()
    unpacked.write_bytes(bytes(len(content)))
    assert load(home, cache=tmp_path / "cache").examples[0].path.read_bytes() == content


RESULTS = {
    "beside the truth": [
        {"image": n, "caption": TRUTH[n][0], "pred": c} for n, c in GUESSES.items()
    ],
    "any name beside references": [
        {"id": n, "ground_truth": TRUTH[n], "blip2": c} for n, c in GUESSES.items()
    ],
    "beside a prompt": [{"file": n, "prompt": "Say it.", "text": c} for n, c in GUESSES.items()],
    "objects by name": {n: [{"caption": c}] for n, c in GUESSES.items()},
    "nested": {
        "model": "mine",
        "results": [{"image": n, "output": {"text": c, "p": 1}} for n, c in GUESSES.items()],
    },
    "our own lines": "\n".join(
        json.dumps({"image": n, "caption": c, "sentence": "No.", "top": [{"caption": "a b"}]})
        for n, c in GUESSES.items()
    ),
}


@pytest.mark.parametrize("content", RESULTS.values(), ids=RESULTS)
def test_the_models_captions_are_the_ones_scored(tmp_path, content):
    references = saved(tmp_path / "truth.json", TRUTH)
    scores = captioning.score(saved(tmp_path / "results", content), references)
    assert (scores["images"], scores["bleu1"]) == (6, pytest.approx(60))  # three words of five


def test_results_in_doubt(cli, tmp_path):
    rows = [(n, TRUTH[n][0], c) for n, c in GUESSES.items()]
    results = saved(tmp_path / "r.csv", table(rows, ("image", "caption", "mine")))
    line = ["score", results, "--json", "--references", saved(tmp_path / "truth.json", TRUTH)]
    assert cli(*line).code == 1 and "--results-column" in cli(*line).err
    assert "6 of the 6 results are the same" in cli(*line, results_column="caption").err
    assert cli(*line, results_column="mine").json["bleu1"] == pytest.approx(60)


def test_what_caption_prints_as_csv_reads_back(cli, tmp_path):
    truth = {"-Ab3.jpg": "a dog, asleep", "=1.jpg": "-5 on a sign", "a, b.jpg": 'a "big" cat'}
    lines = [as_csv({"image": name, "caption": text}) for name, text in truth.items()]
    lines.append(as_csv({"image": "@bad.jpg", "error": "it is empty, or not an image"}))
    results = saved(tmp_path / "r.csv", "\n".join([",".join(COLUMNS), *lines]))
    references = saved(tmp_path / "truth.json", truth | {"@bad.jpg": "a cow"})
    outcome = cli("score", results, "--json", references=references)
    assert (outcome.json["images"], outcome.json["bleu1"]) == (3, pytest.approx(100))
    assert "@bad.jpg: it is empty" in outcome.err
    assert {e.name: e.captions[0] for e in load(results).examples if e.captions} == truth


WORDS = ["a", "dog", "Café", "1,5", "it's", '"so"', "猫", "x;y", "-3", "train", "red,", "50%"]
NAMES = {
    "image": ["image", "Image Name", "file_name", "Bild"],
    "caption": ["caption", "TEXT", "description", "Satz", "label"],
    "split": ["split", "Set", "Teil"],
}
EXTRAS = {"id": lambda n: n, "width": lambda n: 640, "prompt": lambda n: "What is in it?"}
EXTRAS |= {"seen": lambda n: f"2020-01-{n + 1:02}T10:00:00Z", "author": lambda n: f"user{n}"}


def write_randomly(folder, records, rng):
    """(name, caption, split) in one of many containers, under any keys, beside other fields."""
    image, caption, split = (rng.choice(names) for names in NAMES.values())
    extras = rng.sample(sorted(EXTRAS), rng.randint(0, 3))
    rng.shuffle(keys := [image, caption, split, *extras])
    rows = [
        {image: x[0], caption: x[1], split: x[2]} | {key: EXTRAS[key](n) for key in extras}
        for n, x in enumerate(records)
    ]
    rows = [{key: row[key] for key in keys} for row in rows]
    kind = rng.choice(["csv", "csv", "json", "json", "jsonl", "parquet", "arrow", "xlsx", "tar"])
    path, encoding = folder / f"data.{kind}", rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    cells = [["My photographs"], []] * rng.randint(0, 1) + [keys, *(list(x.values()) for x in rows)]
    cells.insert(rng.randint(3, len(cells)), [])
    if kind == "csv":
        dialect = {"delimiter": rng.choice(",;\t|"), "quoting": rng.randint(0, 1)}
        csv.writer(text := io.StringIO(), **dialect).writerows(cells)
        path.write_bytes(text.getvalue().encode(encoding))
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)
    elif kind == "tar":
        members = [(f"{n}.jpg", jpeg(int(row.pop(image)[1:-4]))) for n, row in enumerate(rows)]
        members += [(f"{n}.json", json.dumps(row).encode()) for n, row in enumerate(rows)]
        write_tar(path, members)
    elif kind in ("parquet", "arrow"):
        write = pyarrow.parquet.write_table if kind == "parquet" else pyarrow.feather.write_feather
        write(pyarrow.Table.from_pylist(rows), path)
    else:
        if rng.random() < 0.4:
            rows = [row | {caption: [{"value": row[caption], "n": 1}]} for row in rows]
        shapes = [rows, {"about": "My set", "rows": rows}, {k: [x[k] for x in rows] for k in keys}]
        parts = rows if kind == "jsonl" else [rng.choice(shapes)]
        path.write_text("\n".join(json.dumps(x, ensure_ascii=False) for x in parts), encoding)
    return path


def test_random_records_in_random_layouts_read_back_or_are_refused(tmp_path):
    photographs, refused = {jpeg(n): f"p{n}.jpg" for n in range(8)}, 0
    for seed in range(200):
        rng = random.Random(seed)
        records = [
            (f"p{n}.jpg", " ".join(rng.choices(WORDS, k=rng.randint(1, 6))) + " here", split)
            for n, split in enumerate(["train", "val", "test"] + ["train"] * rng.randint(0, 5))
            for _ in range(rng.randint(1, 3))
        ]
        try:
            examples = load(write_randomly(tmp_path, records, rng)).examples
        except CaptioningError:
            refused += 1
            continue
        names = [photographs[e.path.read_bytes()] if e.path else e.name for e in examples]
        read = [(n, c, e.split) for n, e in zip(names, examples, strict=True) for c in e.captions]
        assert read == records, seed
    assert refused < 10

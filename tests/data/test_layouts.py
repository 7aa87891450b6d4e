"""The rarer layouts, the slips of typed files, and the remedies that messages name."""

import json
import re

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import captioning
from captioning import CaptioningError
from captioning.system import decoding
from tests.data.test_readers import FILES, PAIRS, TRUTH, coco, load, read, table


def chat(name, caption):
    question = {"role": "user", "content": "<image>What is this?"}
    return {"messages": [question, {"role": "assistant", "content": caption}], "images": [name]}


def chat_in_parts(name, caption):
    asked = [{"type": "image", "image": name}, {"type": "text", "text": "What is this?"}]
    answer = {"role": "assistant", "content": [{"type": "text", "text": caption}]}
    return {"messages": [{"role": "user", "content": asked}, answer]}


def llava(name, caption):
    turns = [{"from": "human", "value": "Describe it."}, {"from": "gpt", "value": caption}]
    return {"id": name[0], "image": name, "conversations": turns}


def vizwiz():
    content = coco()
    for flag in ("is_precanned", "is_rejected"):
        content["annotations"].append({"image_id": 1, "caption": "Too dark.", flag: True})
    return content


ENTRIES = [{"image": name, "caption": caption} for name, caption in PAIRS]
SHAPES = {
    "by name": TRUTH,
    "by name, with fields": {
        name: {"sentences": [{"raw": c} for c in x]} for name, x in TRUTH.items()
    },
    "wrapped": {"version": 1, "data": ENTRIES},
    "under images": {"images": ENTRIES},
    "by split": {"train": ENTRIES[:2], "valid": {"b.jpg": "Two dogs"}, "test": ENTRIES[3:]},
    "by column": {key: [entry[key] for entry in ENTRIES] for key in ENTRIES[0]},
    "two views": [{"image_path": [n, "other.jpg"], "report": c} for n, c in PAIRS],
    "vizwiz": vizwiz(),
    "flagged": [*ENTRIES, {"image": "a.jpg", "caption": "Spam", "is_rejected": True}],
    **{form.__name__: [form(*pair) for pair in PAIRS] for form in (chat, chat_in_parts, llava)},
}


def lines(form):
    return "".join(form.format(name=n, stem=n[0], caption=c) + "\n" for n, c in PAIRS)


TEXTS = {
    **{name: json.dumps(shape) for name, shape in SHAPES.items()},
    "fenced": f"Here it is:\n```json\n{json.dumps(ENTRIES, indent=1)}\n```\nEnjoy.",
    "long JSON lines": "\n".join(json.dumps(e | {"pad": " " * 120_000}) for e in ENTRIES),
    "spaced": lines("{name} {caption}"),
    "Flickr8k-CN": lines("{name}#zhc#0 {caption}"),
    "tokens without suffix": lines("{stem}#enc#0 {caption}"),
    "tokens with commas": lines("{name}#0,{caption}"),
    "tokens as CSV": table([(f"{n}#0", c) for n, c in PAIRS], ()),
    "tokens as TSV": table([(f"{n}#0", c) for n, c in PAIRS], (), delimiter="\t"),
    "tokens all quoted": table([(f"{n}#0", c) for n, c in PAIRS], (), delimiter="\t", quoting=1),
    "tokens, then a column": lines("{name}#0\t{caption}\t4"),
    "tokens with a quoted break": table(
        [(f"{n}#0", c.replace("o d", "o\nd").replace("A cat", "A\tcat")) for n, c in PAIRS],
        (),
        delimiter="\t",
    ),
    "a second tab": lines("{name}#0\t{caption}").replace("A ", "A\t"),
    "a second tab in a table": lines("{name}\t{caption}").replace("A c", "A\tc"),
    "no header or suffix": lines("{stem}\t {caption}"),
    "numpy": table([(name, str(np.array(captions))) for name, captions in TRUTH.items()]),
    "comma, no header": lines("{name},{caption}"),
    "comma, image last": "caption,image\n" + lines("{caption},{name}"),
    "comma, then a split": "image,caption,split\n" + lines("{name},{caption},train"),
    "comma, then a blank": "image,caption,notes\n" + lines("{name},{caption},"),
    "comma, then nothing": "image,caption,notes\n" + lines("{name},{caption}"),
    "unclosed": "id,image,caption\n" + lines("1,{name},{caption}").replace("Two", '"Two'),
    "unclosed, no suffix": "image,caption,set\n"
    + lines("{stem},{caption},train").replace("Two", '"Two'),
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_layouts(folder, text):
    (folder / "data.txt").write_text(text, "utf-8")
    assert read(folder / "data.txt") == TRUTH


@pytest.mark.parametrize("delimiter", ";\t|")
def test_the_delimiter_is_found_beside_bare_ids(folder, delimiter):
    rows = [(100 + n, caption) for n, (_, caption) in enumerate(PAIRS)]
    text = table(rows, ("image_id", "caption"), delimiter=delimiter)
    (folder / "data.csv").write_text(text, "utf-8")
    assert [(int(e.name), *e.captions) for e in load(folder / "data.csv").examples] == rows


def test_a_split_list_may_be_named_in_capitals(folder):
    (folder / "data.csv").write_text(table(), "utf-8")
    for name, image in {"TRAIN.TXT": "b.jpg", "Val.Txt": "c.jpg", "TEST.TXT": "a.jpg"}.items():
        (folder / name).write_text(image)
    assert [e.split for e in load(folder / "data.csv").examples] == ["test", "train", "val"]


@pytest.mark.parametrize("lack", ['"{}": ""', '"{}": null', '"other": "{}"'])
@pytest.mark.parametrize(
    "name", ["annotations/captions_val2014.json", "dataset_coco.json", "blip_train.json"]
)
def test_a_caption_that_is_blank_null_or_absent_is_named(folder, name, lack):
    key, text = re.search(r'"(\w+)": "A \\"quiet\\" street"', FILES[name]).group(1, 0)
    (data := folder / "data.json").write_text(FILES[name].replace(text, lack.format(key)))
    assert read(data) == TRUTH | {"a.jpg": TRUTH["a.jpg"][:1]}
    ((item, reason),) = load(data).skipped
    assert "a.jpg" in item and reason == "a caption is blank, or has no words"


@pytest.mark.parametrize("saved", ["{}\n\n \n", "```text\n{}\n```\n"])
def test_bare_results_may_end_in_blank_lines_or_be_fenced(tmp_path, saved):
    text = "a dog on the grass\na cat on the mat"
    (tmp_path / "own.txt").write_text(saved.format(text))
    (tmp_path / "truth.txt").write_text(text)
    scores = captioning.score(tmp_path / "own.txt", tmp_path / "truth.txt")
    assert (scores["images"], scores["bleu4"]) == (2, pytest.approx(100))


def test_splits_as_keys(write_json):
    found = load(write_json("a.json", SHAPES["by split"])).examples
    assert [example.split for example in found] == ["train", "val", "test"]


@pytest.mark.parametrize("name", ["{stem}.caption", "{name}.txt"])
def test_a_file_beside_each_picture(folder, name):
    for file, captions in TRUTH.items():
        note = folder / "images" / name.format(stem=file[0], name=file)
        note.write_text("\n".join(captions), "utf-16")
    assert read(folder) == TRUTH


def test_line_for_line(folder):
    (folder / "raw").mkdir()
    for split, names in {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"]}.items():
        (folder / f"{split}_images.txt").write_text("\n".join(names))
        text = "\n".join(TRUTH[name][0] for name in names)
        (folder / "raw" / f"{split}.1.en").write_text(text + "\n", "utf-8")
        (folder / "raw" / f"{split}.1.de").write_text("ein Hund")
    with pytest.raises(CaptioningError, match="--caption-column en"):
        load(folder)
    assert read(folder, caption_column="en") == {name: x[:1] for name, x in TRUTH.items()}
    assert read(folder / "val_images.txt", caption_column="de") == {"c.jpg": ["ein Hund"]}
    with pytest.raises(CaptioningError, match=r"train.1.de has 1 lines and .*images.txt has 2"):
        load(folder, caption_column="de")


@pytest.mark.parametrize(
    ("content", "advice", "remedy"),
    [
        (b"image,en,de\na.jpg,a dog,ein Hund\n", "--caption-column", {"caption_column": "en"}),
        (b"x,y,text\nb.jpg,a.jpg,a dog\n", "--image-column", {"image_column": "y"}),
        (b"7\ta\ta dog\n", "--image-column", {"image_column": "2"}),
        (
            b'[{"x": "b.jpg", "y": "a.jpg", "text": "a dog"}]',
            "--image-column",
            {"image_column": "y"},
        ),
        (b"a.jpg~a dog\n", "--delimiter", {"delimiter": "~"}),
        (b"a a dog\n", "the word tab or space", {"delimiter": "space"}),
        ("a.jpg,a dog\nb.jpg,亂\n".encode("gbk"), "--encoding", {"encoding": "gbk"}),
    ],
)
def test_following_the_advice_works_for_every_command(
    cli, folder, write_json, content, advice, remedy
):
    (data := folder / "data.txt").write_bytes(content)
    results = write_json("results.json", [{"image_id": "a", "caption": "a dog"}])
    for command in (["data", data], ["score", results, "--references", data]):
        assert advice in cli(*command).err
        assert cli(*command, "--json", **remedy).json["images"]
    assert read(data, **remedy)["a.jpg"] == ["a dog"]


@pytest.mark.parametrize("length", [150_000, 2_000_000])
def test_a_huge_line_is_blamed_for_its_length(folder, length):
    (path := folder / "data.csv").write_text(
        table([("b.jpg", "x " * (length // 2)), *PAIRS]), "utf-8"
    )
    assert read(path) == TRUTH and "over the limit" in load(path).skipped[0].reason
    path.write_text("a.jpg," * (length // 6))
    with pytest.raises(CaptioningError, match="line 1: it is over the limit"):
        load(path)


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\ufeff\0")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_unicode_is_decoded_as_it_was_written(text, encoding):
    assert decoding.decode_text(f"a{text}".encode(encoding), "it") == f"a{text}"


@pytest.mark.parametrize(
    ("encoding", "captions"),
    [
        ("cp1251", ["Собака бежит по пляжу", "Кошка спит на диване", "Двое детей играют в парке"]),
        ("gbk", ["一只狗在沙滩上奔跑", "一只猫在沙发上睡觉", "两个孩子在公园里玩耍"]),
        ("cp1250", ["Pes běží po pláži", "Kočka spí na gauči", "Dvě děti si hrají v přírodě"]),
        ("cp1252", ["Ein Hund läuft", "Größere Bäume", "A dog in a café"]),
        ("utf-16-le", ["A dog", "A cat", "Two children"]),
    ],
)
def test_the_encoding_is_detected_or_given(folder, encoding, captions):
    lines = (f"{name}.jpg,{text}\n" for name, text in zip("abc", captions, strict=True))
    (data := folder / "data.csv").write_bytes("".join(["image,caption\n", *lines]).encode(encoding))
    assert list(read(data).values()) == [[text] for text in captions]
    assert read(data, encoding=encoding) == read(data)
    if encoding != "utf-16-le":
        assert read(data, encoding="koi8-r")["b.jpg"] == [
            captions[1].encode(encoding).decode("koi8-r")
        ]


@pytest.mark.parametrize(
    "text",
    [
        '// mine\n[{"image": "a.jpg"}]',
        '[\n /* mine */ {"image": 1}]',
        '{"a.jpg": "a dog" // mine\n}',
    ],
)
def test_a_comment_in_json_is_named(cli, folder, text):
    (folder / "data.json").write_text(text)
    assert "has a comment on line" in cli("data", folder / "data.json").err


def test_a_workbook_whose_data_is_on_its_second_sheet(folder):
    book = openpyxl.Workbook()
    for row in (["Made by", "the archive in May"], ["Version", 2]):
        book.active.append(row)
    sheet = book.create_sheet("Photographs")
    for row in (["image", "caption"], ["a.jpg", "a dog"]):
        sheet.append(row)
    book.save(folder / "data.xlsx")
    assert read(folder / "data.xlsx") == {"a.jpg": ["a dog"]}


def test_a_workbook_with_a_sheet_for_each_split(folder):
    book, splits = openpyxl.Workbook(), {"Train": "b.jpg", "Validation": "c.jpg", "Test": "a.jpg"}
    book.active.append(["a.jpg", "not of any split"])
    for title, name in splits.items():
        book.create_sheet(title).append([name, "a dog"])
    book.save(folder / "data.xlsx")
    found = {e.name: (e.split, *e.captions) for e in load(folder).examples}
    assert found == {
        "b.jpg": ("train", "a dog"),
        "c.jpg": ("val", "a dog"),
        "a.jpg": ("test", "a dog"),
    }

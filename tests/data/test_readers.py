"""Every format, however it was saved, gives the same data."""

import csv
import io
import json
import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captioning import CaptioningError
from captioning.config.settings import Source
from captioning.data.sources import load_dataset
from captioning.system import files
from tests.support import picture

TRUTH = {
    "a.jpg": ["A café, at night.", 'A "quiet" street'],
    "b.jpg": ["Two dogs"],
    "c.jpg": ["A cat's toy"],
}
PAIRS = [(name, caption) for name, captions in TRUTH.items() for caption in captions]


def load(path, **settings):
    return load_dataset(Source(data=str(path), **settings))


def read(path, **settings):
    return {example.path.name: example.captions for example in load(path, **settings).examples}


def table(rows=PAIRS, header=("image", "caption"), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(
        [header, *rows]
    )
    return text.getvalue()


def coco(ids=(1, 12, 2), names=TRUTH):
    ids = dict(zip(names, ids, strict=True))
    return {
        "images": [{"id": ids[name], "file_name": name} for name in names],
        "annotations": [{"id": 7, "image_id": ids[n], "caption": c} for n, c in PAIRS if n in ids],
    }


def karpathy(splits=("restval", "val", "test")):
    return {
        "images": [
            {
                "filepath": "images",
                "filename": name,
                "imgid": n,
                "cocoid": 100 + n,
                "split": split,
                "sentences": [{"raw": c, "tokens": []} for c in TRUTH[name]],
            }
            for n, (name, split) in enumerate(zip(TRUTH, splits, strict=True))
        ]
    }


FILES = {
    "annotations/captions_val2014.json": json.dumps(coco()),
    "annotations/captions_val2017.json": json.dumps(coco(ids=("1", "12", "2")), indent=1),
    "dataset_coco.json": json.dumps(karpathy()),
    "Flickr8k.token.txt": "".join(f"{name}#0\t{caption}\n" for name, caption in PAIRS),
    "captions.txt": table(),
    "results.csv": "image_name| comment_number| comment\n"
    + "".join(f"{n}| 0| {c}\n" for n, c in PAIRS),
    "blip_test.json": json.dumps(
        [{"image": f"flickr30k-images/{n}", "caption": c} for n, c in TRUTH.items()]
    ),
    "blip_train.json": json.dumps(
        [{"image": n, "caption": c, "image_id": "coco_1"} for n, c in PAIRS]
    ),
    "metadata.jsonl": "".join(
        json.dumps({"file_name": f"images/{n}", "text": c}) + "\n" for n, c in TRUTH.items()
    ),
    "metadata.csv": table(header=("file_name", "text")),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FILES)
def test_formats(folder, name, encoding):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_text(FILES[name], encoding, newline="\n" if encoding == "utf-8" else "\r\n")
    assert read(path) == read(folder) == TRUTH


TABLES = {
    **{f"by {mark!r}": table(delimiter=mark) for mark in ";\t|"},
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "old Mac": table(lineterminator="\r"),
    "empty rows": table().replace("\n", "\n\n,\n"),
    "empty columns": table().replace("\n", ",,\n"),
    "title": "My photos, spring\n\n" + table(),
    "title over semicolons": "Photo captions;\n;\n" + table(delimiter=";"),
    "capitals": table(header=(" Image ", "CAPTION")),
    "other language": table(header=("Bild", "Beschreibung")),
    "no header": table().partition("\n")[2],
    "swapped": table([pair[::-1] for pair in PAIRS], ("caption", "file_name")),
    "pandas index": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "image", "caption")),
    "pandas lists": table(TRUTH.items()),
    "an id too": table([(7, *pair) for pair in PAIRS], ("image_id", "file_name", "caption")),
    "wide": table([(n, *c) for n, c in TRUTH.items()], ("image", "caption_1", "caption_2")),
    "backslashes": table([(f"images\\{n}", c) for n, c in PAIRS]),
    "another machine": table([(f"C:\\Users\\me\\{n.upper()}", c) for n, c in PAIRS]),
    "no suffix": table([(n[0], c) for n, c in PAIRS]),
    "two spellings": table([("images/a.jpg", PAIRS[0][1]), *PAIRS[1:]]),
    "line break": table([(n, c.replace(" ", "\n", 1)) for n, c in PAIRS]),
    "typed by hand": "image, caption\n" + "".join(f"{n}, {c}\n" for n, c in PAIRS),
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_tables(folder, text):
    (folder / "data.csv").write_bytes(text.encode())
    assert read(folder / "data.csv") == TRUTH


WORDS = st.text("abcXYZäßक猫'\",;|\\$=<>#", min_size=1, max_size=6).map("a{}".format)


@given(
    captions=st.lists(
        st.lists(WORDS, min_size=1, max_size=5).map(" ".join), min_size=1, max_size=8
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_the_csv_module_writes_reads_back(
    tmp_path_factory, captions, delimiter, quoting, encoding
):
    path = tmp_path_factory.mktemp("table") / "data.csv"
    pairs = [(f"{n}.jpg", caption) for n, caption in enumerate(captions)]
    path.write_text(table(pairs, delimiter=delimiter, quoting=quoting), encoding)
    assert [(e.name, *e.captions) for e in load(path).examples] == pairs


@given(
    name=st.sampled_from(list(FILES)),
    start=st.integers(0, 300),
    length=st.integers(0, 30),
    junk=st.binary(max_size=3),
)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path_factory, name, start, length, junk):
    path, whole = tmp_path_factory.mktemp("damaged") / name.split("/")[-1], FILES[name].encode()
    path.write_bytes(whole[:start] + junk + whole[start + length :])
    try:
        assert load(path).examples
    except CaptioningError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("PK\3\4\0\0", "not a text file"),
        ("image,caption\na.jpg,a dog\0\n", "line 2 holds a NUL"),
        ('{"images": [{"id": 1', "not valid JSON"),
        ('{"images": [{"file_name": "a.jpg"}], "annotations": []}', "lacks 'id'"),
        ('{"images": [{"id": 1}], "annotations": [{"bbox": []}]}', "instances file"),
        ('[{"image_id": 1, "caption": "a"}]', "results file"),
        ("image,english,german\na.jpg,a dog,ein Hund\n", "--caption-column"),
        ("image,photo,caption\na,b,c\n", "--image-column"),
        ("image,caption,split\na.jpg,x,train\na.jpg,y,test\n", "line 3: a.jpg is in both"),
        ("image,caption,split\na.jpg,x,trian\n", "line 2: 'trian' is not a split"),
        ("just some words\n", "--delimiter"),
    ],
)
def test_refusals(folder, text, message):
    (folder / "data.txt").write_text(text)
    with pytest.raises(CaptioningError, match=f"data.txt.*{message}"):
        load(folder / "data.txt")


def test_flags_settle_what_is_ambiguous(folder):
    (folder / "data.csv").write_text("bild~en~zh\na.jpg~a dog~一只狗\n", "gbk")
    found = read(
        folder / "data.csv", delimiter="~", encoding="gbk", image_column="1", caption_column="zh"
    )
    assert found == {"a.jpg": ["一只狗"]}


def test_limits(folder, monkeypatch):
    (folder / "data.csv").write_text(table([*PAIRS, ("b.jpg", "long " * 3000)]))
    assert read(folder) == TRUTH and "over the limit" in load(folder).skipped[0].reason
    monkeypatch.setattr(files, "MAX_ANNOTATION_BYTES", 10)
    with pytest.raises(CaptioningError, match="limit for an annotation file"):
        load(folder)


def test_a_txt_beside_each_picture(folder):
    for name, captions in TRUTH.items():
        (folder / "images" / name).with_suffix(".txt").write_text(
            "\r\n".join(captions), "utf-8-sig"
        )
    (folder / "images" / "._a.jpg").write_bytes(b"litter")
    assert read(folder) == TRUTH


def test_folders_without_one_clear_set_of_captions(folder):
    with pytest.raises(CaptioningError, match="set holds no captions"):
        load(folder)
    for name in ("old.csv", "new.csv"):
        (folder / name).write_text(table())
    with pytest.raises(CaptioningError, match=r"several files.*new.csv, old.csv"):
        load(folder)


def test_karpathy_comes_first_with_its_ids_and_restval(folder, write_json):
    write_json("set/annotations/captions_val2017.json", coco())
    write_json("set/dataset_coco.json", karpathy())
    assert [(e.id, e.split) for e in load(folder).examples] == [
        (100, "train"),
        (101, "val"),
        (102, "test"),
    ]


def test_an_official_coco_folder_halves_its_validation_images(folder, write_json):
    write_json("set/annotations/captions_train2014.json", coco([5], ["a.jpg"]))
    write_json("set/annotations/captions_val2014.json", coco([6, 7], ["b.jpg", "c.jpg"]))
    first, *rest = (example.split for example in load(folder).examples)
    assert (first, sorted(rest)) == ("train", ["test", "val"])


def test_flickr8ks_split_lists(folder):
    (folder / "Flickr8k.token.txt").write_text(
        FILES["Flickr8k.token.txt"] + "d.jpg.1#0\tgone\n", "utf-8"
    )
    for split, name in zip(("dev", "test", "train"), TRUTH, strict=True):
        (folder / f"Flickr_8k.{split}Images.txt").write_text(name)
    assert [example.split for example in load(folder).examples] == ["val", "test", "train", None]


def test_a_hugging_face_folder_with_a_folder_per_split(tmp_path):
    for split in ("train", "validation", "test"):
        picture(tmp_path / split / "1.png")
        (tmp_path / split / "metadata.csv").write_text(f"file_name,text\n1.png,{split} picture\n")
    found = {e.split: (e.path.parent.name, *e.captions) for e in load(tmp_path).examples}
    assert found["val"] == ("validation", "validation picture") and len(found) == 3


def test_awkward_names_get_one_record_each(tmp_path):
    names = ["a/1.jpg", "b/1.jpg", "my photos/a b #1%.jpg", "é.jpg"]
    for name in names:
        picture(tmp_path / "images" / unicodedata.normalize("NFD", name))
    (tmp_path / "data.csv").write_text(
        table([(name, name) for name in [*names, "c/1.jpg"]]), "utf-8"
    )
    *found, lost = load(tmp_path).examples
    assert [
        unicodedata.normalize("NFC", e.path.relative_to(tmp_path / "images").as_posix())
        for e in found
    ] == names
    assert lost.path is None


def test_splits_and_subsets_are_seeded_nested_and_blind_to_row_order(tmp_path):
    def split(name, count=None):
        return {
            e.name for e in load_dataset(Source(data=str(tmp_path / "d.csv")), count).split(name)
        }

    pairs = [(f"{n}.jpg", caption) for n in range(100) for caption in ("one", "two")]
    (tmp_path / "d.csv").write_text(table(pairs))
    train, val, test = map(split, ("train", "val", "test"))
    assert (len(train), len(val), len(test), len(train | val | test)) == (80, 10, 10, 100)
    small = split("train", 5)
    random.Random(0).shuffle(pairs)
    (tmp_path / "d.csv").write_text(table(pairs))
    assert len(small) == 5 and small < split("train", 20) < train and split("test", 5) == test


def test_bad_items_are_named_and_the_rest_stay_aligned(cli, folder):
    whole = (folder / "images" / "a.jpg").read_bytes()
    broken = {"cut.jpg": whole[:-40], "empty.jpg": b"", "page.jpg": b"<html>"}
    for name, content in broken.items():
        (folder / "images" / name).write_bytes(content)
    extra = [("a.jpg", " "), ("b.jpg", "?!"), ("gone.jpg", "x"), *((name, "x") for name in broken)]
    (folder / "data.csv").write_text(table([*extra, *PAIRS]), "utf-8")
    found = cli("data", folder, "--json").json
    assert (found["format"], found["images"], found["captions"], found["readable"]) == (
        "table",
        7,
        8,
        3,
    )
    assert {skip["item"] for skip in found["skipped"]} == {
        "a.jpg (line 2)",
        "b.jpg (line 3)",
        "gone.jpg",
        *broken,
    }
    assert {e.name: e.captions for e in load(folder).examples}.items() > TRUTH.items()
    assert "gone.jpg: the photograph was not found" in cli("data", folder).out


def test_training_goes_on_past_a_few_bad_photographs_but_not_many(cli, tiny, tmp_path):
    for n in range(12):
        picture(tmp_path / "set" / f"{n}.jpg", n)
    (tmp_path / "set" / "d.csv").write_text(table([(f"{n}.jpg", "a thing") for n in range(12)]))
    settings = tiny | {"data": tmp_path / "set", "epochs": 1}
    lost = load(tmp_path / "set").split("train")
    lost[0].path.write_bytes(b"")
    few = cli("train", "soft", **settings, out=tmp_path / "few")
    assert few.code == 0 and f"{lost[0].name}: it is empty" in few.err
    for example in lost[1:5]:
        example.path.unlink()
    many = cli("train", "soft", **settings, out=tmp_path / "many")
    assert many.code == 1 and "5 of the 12 photographs" in many.err and "--images" in many.err


def test_a_name_that_fits_two_files_gets_neither(folder):
    picture(folder / "masks" / "a.jpg")
    (folder / "data.csv").write_text(table(), "utf-8")
    ((item, reason),) = load(folder).skipped
    assert item == "a.jpg" and "masks" in reason and "--images" in reason
    assert read(folder, images=folder / "images") == TRUTH


def test_files_that_each_number_their_images_from_one_keep_them_apart(folder, write_json):
    for split, name in zip(("train", "val", "test"), TRUTH, strict=True):
        write_json(f"set/annotations/captions_{split}.json", coco([1], [name]))
    assert {e.id: e.captions for e in load(folder).examples} == TRUTH

import gzip
import io
import json
import tarfile
import tracemalloc

import pyarrow.parquet
import pytest

from captioning import CaptioningError
from tests.data.test_readers import load
from tests.support import jpeg, write_parquet


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))


def samples(count, padding=0):
    for n in range(count):
        yield from ((f"{n}.jpg", jpeg(n) + bytes(padding)), (f"{n}.txt", f"thing {n}".encode()))


@pytest.mark.parametrize("listed", [False, True])
def test_parquet_with_a_file_for_each_split(tmp_path, listed):
    for first, split in zip((0, 10, 20), ("train", "valid", "test"), strict=True):
        write_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet", 3, first, listed)
    examples = load(tmp_path).examples
    assert len({example.id for example in examples}) == 9  # though their names repeat
    for example in examples:
        n = int(example.captions[0].split()[-1])
        assert example.captions == [f"thing {n}", f"object {n}"]
        assert (example.path.read_bytes(), example.split) == (
            jpeg(n),
            ("train", "val", "test")[n // 10],
        )


def test_webdataset_with_captions_as_text_or_json(tmp_path):
    write_tar(tmp_path / "train-0.tar", samples(2))
    notes = json.dumps({"caption": "thing 5", "url": "http://example.org/x.jpg"}).encode()
    write_tar(tmp_path / "test-0.tar", [("../../a.json", notes), ("../../a.jpg", jpeg(5))])
    (tmp_path / "test-0_stats.json").write_text("{}")
    found = {e.captions[0]: e.path.read_bytes() for e in load(tmp_path).examples}
    assert found == {f"thing {n}": jpeg(n) for n in (0, 1, 5)}
    assert [example.captions for example in load(tmp_path).split("test")] == [["thing 5"]]


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_the_photographs_are_never_all_in_memory(tmp_path, kind):
    def peak(count):
        path = tmp_path / f"{count}.{kind}"
        if kind == "tar":
            write_tar(path, samples(count, 100_000))
        else:
            write_parquet(path, count, padding=100_000)
        tracemalloc.start()
        assert len(load(path).examples) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small = peak(20)
    assert peak(200) - small < 180 * 100_000 / 5


def test_what_is_not_one_set_of_shards_is_refused(tmp_path):
    for language in ("en", "de"):
        write_parquet(tmp_path / language / "train.parquet", 3)
    with pytest.raises(CaptioningError, match="several sets of shards, in de, en"):
        load(tmp_path)
    assert len(load(tmp_path / "de").examples) == 3
    (cut := tmp_path / "cut.parquet").write_bytes((tmp_path / "en/train.parquet").read_bytes()[:-9])
    write_tar(plain := tmp_path / "photos.tar", [("a.jpg", jpeg(0)), ("captions.txt", b"a.jpg,x")])
    write_tar(short := tmp_path / "short.tar", samples(3))
    short.write_bytes(short.read_bytes()[:700])
    for path, cause in {cut: "is cut short", short: "is cut short", plain: "Unpack it"}.items():
        with pytest.raises(CaptioningError, match=f"{path.name}.*{cause}"):
            load(path)


def test_parquet_with_class_labels_times_and_notes_beside_it(tmp_path):
    features = {"split": {"_type": "ClassLabel", "names": ["test", "validation", "train"]}}
    columns = {
        "image": [jpeg(n) for n in range(3)],
        "text": ["a dog"] * 3,
        "split": [2, 0, 1],
        "seen": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns")),
    }
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=notes), tmp_path / "0.parquet")
    (tmp_path / "_info.json").write_text("{}")
    assert [example.split for example in load(tmp_path).examples] == ["train", "test", "val"]


@pytest.mark.parametrize(
    ("names", "gap"),
    [
        (["a-00000-of-00003", "a-00001-of-00003"], "00002"),
        (["a-00001-of-00002", "a-00002-of-00002"], None),
        (["000", "001", "003"], "002"),
        (["photos2019", "photos2024"], None),
    ],
)
def test_a_gap_in_numbered_shards_is_named(tmp_path, caplog, names, gap):
    for number, name in enumerate(names):
        write_parquet(tmp_path / f"{name}.parquet", 1, number)
    assert len(load(tmp_path / "*.parquet").examples) == len(names)
    assert f"from {gap}" in caplog.text if gap else not caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ["v1.{}.jpg", "v1.{}.txt"],
        ["{}.jpg", "{}.txt", "{}.seg.png", "{}.url.txt"],
        ["a.b/{}.input.jpg", "a.b/{}.caption.txt"],
        ["{}.jpg", "{}.jpg.txt"],
    ],
)
def test_the_members_of_a_sample_are_told_apart_in_any_order(tmp_path, names):
    contents = [jpeg, lambda n: b"thing %d" % n, lambda n: jpeg(9), lambda n: b"not this"]
    members = [(x.format(n), f(n)) for x, f in zip(names, contents, strict=False) for n in range(3)]
    write_tar(tmp_path / "a.tar", members)
    read = [(e.path.read_bytes(), e.captions) for e in load(tmp_path).examples]
    assert read == [(jpeg(n), [f"thing {n}"]) for n in range(3)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_two_tars_joined_are_both_read(tmp_path, caplog, pack):
    write_tar(first := tmp_path / "a.tar", samples(2))
    write_tar(second := tmp_path / "b.tar", [("0.jpg", jpeg(7)), ("0.txt", b"thing 7")])
    (both := tmp_path / "c.tar").write_bytes(pack(first.read_bytes()) + pack(second.read_bytes()))
    assert [e.captions for e in load(both).examples] == [[f"thing {n}"] for n in (0, 1, 7)]
    assert "two tars joined" in caplog.text


def test_a_tar_that_is_cut_anywhere_is_refused(tmp_path):
    write_tar(path := tmp_path / "a.tar", samples(2))
    whole = path.read_bytes()
    for size in range(128, len(whole.rstrip(b"\0")) + 500, 128):
        path.write_bytes(whole[:size])
        with pytest.raises(CaptioningError, match="is cut short"):
            load(path)


def test_a_damaged_photograph_in_the_cache_is_unpacked_again(tmp_path):
    write_parquet(path := tmp_path / "a.parquet", 2)
    zeroed, cut = (example.path for example in load(path, cache=tmp_path).examples)
    zeroed.write_bytes(bytes(len(jpeg(0))))
    cut.write_bytes(jpeg(1)[:-9])
    assert [e.path.read_bytes() for e in load(path, cache=tmp_path).examples] == [jpeg(0), jpeg(1)]


def test_shards_train(cli, tiny, tmp_path):
    write_parquet(tmp_path / "set.parquet", 12)
    outcome = cli(
        "train", "soft", **tiny | {"data": tmp_path / "set.parquet"}, out=tmp_path / "run"
    )
    assert outcome.code == 0 and list((tmp_path / "run").glob("figures/overlays/*.png"))


def test_arrow_streams_as_save_to_disk_writes_them(tmp_path):
    for n, split in enumerate(["test", "train", "validation"]):
        rows = pyarrow.table({"image": [{"bytes": jpeg(n), "path": None}], "text": [f"thing {n}"]})
        (folder := tmp_path / split).mkdir()
        with pyarrow.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), rows.schema) as file:
            file.write_table(rows)
        for name in ("state.json", "dataset_info.json", "../dataset_dict.json"):
            (folder / name).write_text("{}")
    found = [(e.split, e.path.read_bytes(), *e.captions) for e in load(tmp_path).examples]
    assert found == [(x, jpeg(n), f"thing {n}") for n, x in enumerate(["test", "train", "val"])]

import io
import json
import tarfile
import tracemalloc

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


def test_shards_train(cli, tiny, tmp_path):
    write_parquet(tmp_path / "set.parquet", 12)
    outcome = cli(
        "train", "soft", **tiny | {"data": tmp_path / "set.parquet"}, out=tmp_path / "run"
    )
    assert outcome.code == 0 and list((tmp_path / "run").glob("figures/overlays/*.png"))

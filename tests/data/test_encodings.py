"""Text is decoded as it was written, or reading stops at the line that is in doubt."""

import pytest

from captioning import CaptioningError
from tests.data.test_readers import load, read
from tests.data.test_shards import write_tar
from tests.support import jpeg, picture

FRENCH = ["un chien près du lac", "une fenêtre fermée", "un café à Paris"]
CHINESE = ["一只狗", "小猫", "两个孩子", "红色汽车", "一只鸟", "女人骑马", "海边", "男人在跑步"]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(("odd", "usual", "line"), [("cp1252", "utf-8", 3), ("utf-8", "cp1252", 2)])
def test_a_row_in_another_encoding_is_named(folder, odd, usual, line, line_end):
    rows = [f"{n}.jpg,{FRENCH[n % 3]}".encode(odd if n == 1 else usual) for n in range(60)]
    (folder / "data.csv").write_bytes(line_end.join([b"image,caption", *rows]))
    with pytest.raises(CaptioningError, match=f"data.csv, line {line}, is not"):
        load(folder)


def test_json_on_one_line_in_two_encodings_is_refused(folder):
    content = '{"a.jpg": "près du lac", '.encode() + '"b.jpg": "un café"}'.encode("cp1252")
    (folder / "data.json").write_bytes(content)
    with pytest.raises(CaptioningError, match="line 1, is not"):
        load(folder)


def write_sidecars(folder, contents):
    for number, content in enumerate(contents):
        picture(folder / f"{number}.jpg", number, (8, 8))
        (folder / f"{number}.txt").write_bytes(content)


def test_short_sidecars_are_decoded_together(tmp_path):
    contents = [text.encode("gbk") for text in CHINESE]
    write_sidecars(tmp_path, [*contents, "大树".encode("utf-8-sig"), "小船".encode("utf-16")])
    assert list(read(tmp_path).values()) == [[text] for text in [*CHINESE, "大树", "小船"]]


def test_the_short_texts_of_a_shard_are_decoded_together(tmp_path):
    members = [(f"{n}.jpg", jpeg(n)) for n in range(len(CHINESE))]
    members += [(f"{n}.txt", text.encode("gbk")) for n, text in enumerate(CHINESE)]
    write_tar(tmp_path / "0.tar", members)
    assert list(load(tmp_path / "0.tar").captions()) == CHINESE


@pytest.mark.parametrize(("texts", "encoding"), [(FRENCH, "cp1252"), (CHINESE[2:], "gbk")])
def test_a_sidecar_in_another_encoding_is_named(tmp_path, texts, encoding):
    write_sidecars(tmp_path, [x.encode(encoding if n else "utf-8") for n, x in enumerate(texts)])
    with pytest.raises(CaptioningError, match=r"1\.txt, line 1, is not"):
        load(tmp_path)


def test_a_list_of_names_may_be_in_utf16(folder):
    (folder / "images.txt").write_text("a.jpg\nb.jpg\n", "utf-16")
    (folder / "captions.txt").write_text("a red dog\na blue cat\n", "utf-16")
    assert read(folder) == {"a.jpg": ["a red dog"], "b.jpg": ["a blue cat"]}

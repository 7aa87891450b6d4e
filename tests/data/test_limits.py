"""Input that is huge or absurd gets a result or a refusal, under a cap on memory and time."""

import json
import subprocess
import sys
import zipfile

import pyarrow.parquet
import pytest

from tests.support import picture

# Each file is read in one process that may use 2 GB, and 60 seconds of the processor.
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from captioning import CaptioningError
from captioning.config.settings import Source
from captioning.data.sources import load_dataset
for path in sys.argv[1:]:
    try:
        print(len(load_dataset(Source(data=path)).examples), "images")
    except CaptioningError as error:
        print(error)
"""


def nested(depth):
    return "[" * depth + '"a dog"' + "]" * depth


def test_absurd_files(tmp_path):
    texts = {
        "deep.json": (f'[{{"image": "a.jpg", "caption": {nested(600)}}}]', "limit of 32 levels"),
        "deeper.json": (nested(100_000), "limit of 32 levels"),
        "splits.json": ('{"train": ' * 600 + "[]" + "}" * 600, "limit of 32 levels"),
        "keys.json": (
            json.dumps([{"image": f"{n}.jpg", "caption": "a", f"k{n}": 1} for n in range(12_000)]),
            "limit of 10,000 fields",
        ),
        "fewer keys.json": (
            json.dumps([{"image": f"{n}.jpg", "caption": "a", f"k{n}": 1} for n in range(3_000)]),
            "3000 images",
        ),
        "names.json": (json.dumps({f"{n}.jpg": "a dog" for n in range(10_000)}), "10000 images"),
    }
    expected = {name: message for name, (_, message) in texts.items()}
    for name, (text, _) in texts.items():
        (tmp_path / name).write_text(text)
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 4000, ["a " * 500_000])  # 4 GB
    table = pyarrow.table({"image": ["a.jpg"] * 4000, "caption": repeated})
    options = {"store_schema": False, "compression": "zstd", "dictionary_pagesize_limit": 1 << 24}
    pyarrow.parquet.write_table(table, tmp_path / "repeats.parquet", **options)
    nothing = pyarrow.table({"image": pyarrow.nulls(3_000_000, pyarrow.string())})
    pyarrow.parquet.write_table(nothing, tmp_path / "rows.parquet")
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a.jpg", "w") as member,
    ):
        for _ in range(250):
            member.write(bytes(1_000_000))
    expected |= dict.fromkeys(("repeats.parquet", "rows.parquet", "a.zip"), "the limit is 200 MB")

    command = [sys.executable, "-c", CAPPED, *expected]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, message in zip(done.stdout.splitlines(), expected.values(), strict=True):
        assert message in line


def test_slivers_of_pictures_are_trained_on(cli, tiny, tmp_path):
    for n in range(6):
        picture(tmp_path / "set" / f"{n}.jpg", n, (5000, 3) if n % 2 else (3, 5000))
        (tmp_path / "set" / f"{n}.txt").write_text("a thin line")
    settings = tiny | {"data": tmp_path / "set", "epochs": 1, "test_images": 3}
    assert cli("train", **settings, out=tmp_path / "run").code == 0


@pytest.mark.parametrize("size", [(5000, 3), (3, 5000)])
def test_a_sliver_of_a_picture_is_captioned(cli, runs, tmp_path, size):
    picture(tmp_path / "sliver.jpg", size=size)
    assert "caption" in cli("caption", runs / "soft", tmp_path / "sliver.jpg", "--json").json

import csv
import json
import threading
from collections import Counter
from pathlib import Path

import psutil
import pytest
from PIL import Image

from captioning import CaptioningError
from captioning.config.settings import Source
from captioning.data import coco, download, sources
from captioning.data.screening import usable_photos
from captioning.evaluation.grounding import Boxes
from tests.coco_server import ARCHIVE, serving, site, site_2014
from tools.list_coco_wide import listing

IMAGE = "/train2017/000000000003.jpg"


@pytest.fixture
def server(monkeypatch, tmp_path):
    with serving() as server:
        monkeypatch.setenv("CAPTIONING_COCO_URL", server.url)
        monkeypatch.setenv("CAPTIONING_CACHE", str(tmp_path / "cache"))
        yield server


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Waiting takes no real time. Each thread has its own clock, which its waits move forward."""

    class Clock(threading.local):
        now = 0.0

        def sleep(self, seconds):
            self.now += seconds

    clock = Clock()
    monkeypatch.setattr("tenacity.nap.time", clock)
    monkeypatch.setattr(download, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def firewall(server, clock, monkeypatch):
    """Once called, every connection times out on each of eight addresses, as S3 has."""
    attempts = []

    def dropped(address, timeout, **options):
        attempts.append(clock.now)
        clock.sleep(8 * timeout)
        raise TimeoutError

    def start():
        monkeypatch.setattr("urllib3.util.connection.create_connection", dropped)
        return attempts

    return start


def fetch(data, **settings):
    photos = usable_photos(sources.load_dataset(Source(data=data, **settings)), ["all"], Source())
    return {
        split: {p.example.id for p in photos if p.example.split == split}
        for split in ("train", "val", "test")
    }


def test_subsets_nest_and_fetch_only_what_is_new(server, monkeypatch):
    monkeypatch.setattr(coco, "HELD_OUT", 1)
    small = fetch("coco-3")
    assert len(server.requests) == 1 + 3 + 2
    large = fetch("coco-0.008k")
    assert len(server.requests) == 1 + 8 + 2
    assert small["train"] < large["train"] and small | {"train": large["train"]} == large
    whole = fetch("coco")
    assert list(map(len, whole.values())) == [12, 2, 2] and small["test"] < whole["test"]


def test_smaller_held_out_splits_fetch_less_and_leave_training_alone(server):
    small = fetch("coco-11", val_images=1, test_images=1)
    assert len(server.requests) == 1 + 11 + 2
    whole = fetch("coco-11")
    assert small["train"] == whole["train"]
    assert small["val"] < whole["val"] and small["test"] < whole["test"]


def test_faults_are_retried_and_a_cut_archive_is_continued(server, tmp_path):
    server.faults.update({ARCHIVE: [503, "cut"], IMAGE: [404, 503, "cut"]})
    assert len(fetch("coco")["train"]) == 12
    assert [start > 0 for path, start in server.requests if path == ARCHIVE] == [False, False, True]
    assert (tmp_path / "cache" / "coco" / IMAGE[1:]).read_bytes() == server.content[IMAGE]


def test_a_lasting_fault_is_named_and_the_next_run_finishes(server, tmp_path):
    server.faults[IMAGE] = [503] * 100
    with pytest.raises(CaptioningError, match=IMAGE):
        fetch("coco")
    server.faults.clear()
    assert not (tmp_path / "cache" / "coco" / IMAGE[1:]).exists()
    assert len(fetch("coco")["train"]) == 12


def test_a_transfer_goes_on_for_as_long_as_it_gains(server, clock, tmp_path):
    server.content["/big"] = bytes(range(256)) * 20_000
    server.faults["/big"] = ["cut", *[503] * 10] * 3
    download.fetch(server.url + "/big", tmp_path / "big")
    assert (tmp_path / "big").read_bytes() == server.content["/big"] and clock.now > 120


def test_an_outage_is_waited_out_for_a_minute(server, clock, tmp_path):
    server.faults[IMAGE] = [503] * 100
    with pytest.raises(CaptioningError, match="HTTP 503"):
        download.fetch(server.url + IMAGE, tmp_path / "a.jpg")
    assert 60 <= clock.now < 70


def test_behind_a_firewall_the_advice_comes_within_half_a_minute(firewall, clock, caplog):
    attempts = firewall()
    with pytest.raises(CaptioningError, match=r"ConnectTimeout.*local copy"):
        fetch("coco-1k")
    (warning,) = caplog.messages
    assert "local copy" in warning and attempts[1] < 30 and clock.now < 90


def test_behind_a_firewall_images_warn_once_and_stop_together(server, firewall, caplog):
    server.content |= site(train=400, val=4)
    sources.load_dataset(Source(data="coco"))
    attempts = firewall()
    with pytest.raises(CaptioningError, match="ConnectTimeout"):
        fetch("coco")
    assert len(caplog.messages) == 1 and len(attempts) < 3 * 400


@pytest.mark.parametrize("status", [403, 404])
def test_an_image_that_the_server_lacks_is_named_and_skipped(server, caplog, status):
    server.faults[IMAGE] = [status] * 5
    assert fetch("coco")["train"] == set(range(12)) - {3}
    assert f"{IMAGE} is not on the server" in caplog.text


def test_a_server_that_refuses_every_image_stops_it(server, monkeypatch):
    monkeypatch.setattr(download, "MOST_ABSENT", 5)
    server.faults.update({path: [403] * 9 for path in server.content if path != ARCHIVE})
    with pytest.raises(CaptioningError, match="HTTP 403"):
        fetch("coco")


def test_the_terms_come_before_the_first_download_only(server, cli):
    server.faults[ARCHIVE] = [404] * download.ABSENT_ATTEMPTS
    assert ["termsofuse" in cli("data", "coco").err for _ in range(3)] == [True, True, False]


def test_a_whole_part_left_by_a_kill_is_no_obstacle(server, tmp_path):
    (tmp_path / ".a.jpg.part").write_bytes(server.content[IMAGE])
    download.fetch(server.url + IMAGE, tmp_path / "a.jpg")
    assert (tmp_path / "a.jpg").read_bytes() == server.content[IMAGE]


def test_with_no_server_it_says_how_to_use_a_local_copy(server, cli):
    server.shutdown()
    server.server_close()
    outcome = cli("train", "soft", data="coco-1k")
    assert outcome.code == 1 and "local copy" in outcome.err


def test_a_subset_trains(server, cli, tiny, tmp_path):
    outcome = cli("train", "hard", **tiny | {"data": "coco-8"}, out=tmp_path / "run")
    assert outcome.code == 0 and "test split, 2 images" in outcome.out


@pytest.fixture
def wide_copy(server, tmp_path, monkeypatch):
    """A local copy of a small coco-wide, which is also listed and served.

    It does not know COCO's ids of its odd images, and the server lacks the last of them.
    """
    official = {n: ["A dog.", f"It says\nw{'o' * n}f.\n"] for n in range(1, 14)}
    server.content |= site_2014({n: official[n] for n in range(1, 13)} | {99: ["Not listed."]})
    images = [
        {
            "cocoid": n + n % 2 * 10**6,
            "filename": f"{n}.jpg",
            "split": {2: "val", 4: "test"}.get(n, "train"),
            "sentences": [{"raw": text} for text in ("A dog.", "It says", f"w{'o' * n}f.")],
        }
        for n in official
    ]
    (copy := tmp_path / "copy").mkdir()
    (copy / "dataset_coco.json").write_text(json.dumps({"images": images}))
    (tmp_path / "list.csv").write_text(listing(copy))
    (copy / "dataset_coco.json").write_text(json.dumps({"images": images[:-1]}))
    monkeypatch.setattr(coco, "WIDE_LIST", tmp_path / "list.csv")
    return copy


@pytest.mark.parametrize("train_images", [None, 4])
def test_coco_wide_equals_the_copy_that_it_was_listed_from(wide_copy, train_images):
    fetched, local = (
        sources.load_dataset(Source(data=data), train_images)
        for data in ("coco-wide", str(wide_copy))
    )
    rows = [[(e.id, e.split, e.captions) for e in data.examples] for data in (fetched, local)]
    assert rows[0] == rows[1] and len(rows[0]) == (train_images or 10) + 2
    assert fetched.skipped == [("image 1000013", "no image of val2014 matches it")]


def test_coco_wide_fetches_what_is_needed_squashed_and_with_boxes(wide_copy, server):
    dataset = sources.load_dataset(Source(data="coco-wide"), 3)
    photos = usable_photos(dataset, ["all"], Source())
    wanted = {f"/val2014/COCO_val2014_{photo.example.id % 10**6:012}.jpg" for photo in photos}
    assert len(wanted) == 5 and {path for path, _ in server.requests[1:]} == wanted
    for photo in photos:
        with Image.open(photo.path) as image:
            assert image.size == (224, 224)
    assert Boxes(dataset.instances, [4]).objects == {4: {"dog": [(0.25, 0, 0.75, 1)]}}
    usable_photos(sources.load_dataset(Source(data="coco-wide"), 3), ["all"], Source())
    assert len(server.requests) == 6 and sources.is_built_in("coco-wide")


def test_the_list_of_coco_wide_knows_cocos_id_of_every_held_out_image():
    rows = list(csv.DictReader(coco.WIDE_LIST.read_text().splitlines()))
    kinds = Counter((row["split"], bool(row["fingerprint"])) for row in rows)
    assert kinds == {
        ("train", False): 3831,
        ("train", True): 2169,
        ("val", False): 800,
        ("test", False): 2000,
    }
    assert len({row["fingerprint"] or row["id"] for row in rows}) == 8800


def test_a_damaged_archive_is_named_and_fetched_again(server):
    whole, server.content[ARCHIVE] = server.content[ARCHIVE], b"<html>Sign in</html>"
    with pytest.raises(CaptioningError, match="arrived damaged"):
        fetch("coco")
    server.content[ARCHIVE] = whole
    assert len(fetch("coco")["train"]) == 12


def test_the_archive_is_closed_before_it_is_deleted(server, monkeypatch, tmp_path):
    """Windows refuses to delete an open file. A member with a wrong checksum fails while open."""

    def unlink_as_windows_does(path, missing_ok=False, unlink=Path.unlink):
        if str(path.resolve()) in [file.path for file in psutil.Process().open_files()]:
            raise PermissionError(f"{path} is being used by another process")
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink_as_windows_does)
    whole = server.content[ARCHIVE]
    server.content[ARCHIVE] = whole.replace(b"thing 1", b"thing X", 1)
    with pytest.raises(CaptioningError, match=r"arrived damaged.*CRC"):
        fetch("coco")
    server.content[ARCHIVE] = whole
    assert len(fetch("coco")["train"]) == 12 and not list(tmp_path.rglob("*.zip"))

from types import SimpleNamespace

import pytest

from captioning import CaptioningError
from captioning.config.settings import Source
from captioning.data import download, sources
from captioning.data.screening import usable_photos
from tests.coco_server import ARCHIVE, serving

IMAGE = "/train2017/000000000003.jpg"


@pytest.fixture
def server(monkeypatch, tmp_path):
    with serving() as server:
        monkeypatch.setenv("CAPTIONING_COCO_URL", server.url)
        monkeypatch.setenv("CAPTIONING_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(download, "PAUSES", (0, 0.01, 0.02))
        yield server


def fetch(data):
    photos = usable_photos(sources.load_dataset(Source(data=data)), ["all"], Source())
    return {
        split: {p.example.id for p in photos if p.example.split == split}
        for split in ("train", "val", "test")
    }


def test_subsets_nest_and_fetch_only_what_is_new(server, monkeypatch):
    monkeypatch.setattr(sources, "COCO_HELD_OUT", 1)
    small = fetch("coco-3")
    assert len(server.requests) == 1 + 3 + 2
    large = fetch("coco-0.008k")
    assert len(server.requests) == 1 + 8 + 2
    assert small["train"] < large["train"] and small | {"train": large["train"]} == large
    whole = fetch("coco")
    assert list(map(len, whole.values())) == [12, 2, 2] and small["test"] < whole["test"]


def test_faults_are_retried_and_a_cut_archive_is_continued(server, tmp_path):
    server.faults.update({ARCHIVE: [503, "cut"], IMAGE: [404, 503, "cut"]})
    assert len(fetch("coco")["train"]) == 12
    assert [start > 0 for path, start in server.requests if path == ARCHIVE] == [False, False, True]
    assert (tmp_path / "cache" / "coco" / IMAGE[1:]).read_bytes() == server.content[IMAGE]


def test_a_lasting_fault_is_named_and_the_next_run_finishes(server, tmp_path):
    server.faults[IMAGE] = [503] * 4
    with pytest.raises(CaptioningError, match=IMAGE):
        fetch("coco")
    assert not (tmp_path / "cache" / "coco" / IMAGE[1:]).exists()
    assert len(fetch("coco")["train"]) == 12


def test_a_transfer_goes_on_for_as_long_as_it_gains(server, tmp_path):
    server.content["/big"], server.faults["/big"] = bytes(range(256)) * 20_000, ["cut"] * 7
    download.fetch(server.url + "/big", tmp_path / "big")
    assert (tmp_path / "big").read_bytes() == server.content["/big"]


def test_an_outage_of_a_minute_is_waited_out(tmp_path, monkeypatch):
    with serving() as server:
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=(waits := []).append))
        server.faults[IMAGE] = [503] * 7
        download.fetch(server.url + IMAGE, tmp_path / "a.jpg")
    assert sum(waits) > 60


@pytest.mark.parametrize("status", [403, 404])
def test_an_image_that_the_server_lacks_is_named_and_skipped(server, caplog, status):
    server.faults[IMAGE] = [status] * 4
    assert fetch("coco")["train"] == set(range(12)) - {3}
    assert f"{IMAGE} is not on the server" in caplog.text


def test_a_server_that_refuses_every_image_stops_it(server, monkeypatch):
    monkeypatch.setattr(download, "MOST_ABSENT", 5)
    server.faults.update({path: [403] * 9 for path in server.content if path != ARCHIVE})
    with pytest.raises(CaptioningError, match="HTTP 403"):
        fetch("coco")


def test_the_terms_come_before_the_first_download_only(server, cli):
    server.faults[ARCHIVE] = [503] * 4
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

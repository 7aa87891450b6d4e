"""What is asked of the Hub for an address. Nothing is fetched."""

import huggingface_hub
import pytest

from captioning import CaptioningError
from captioning.system import hub


@pytest.mark.parametrize(
    ("end", "revision", "part"),
    [
        ("", None, ""),
        ("/data/", None, "data"),
        ("@v1.0/data", "v1.0", "data"),
        ("@refs/convert/parquet/default/train", "refs/convert/parquet", "default/train"),
        ("@refs%2Fconvert%2Fparquet", "refs/convert/parquet", ""),
        ("@refs/pr/1/data/train-*.parquet", "refs/pr/1", "data/train-*.parquet"),
    ],
)
def test_revisions_and_parts(monkeypatch, tmp_path, end, revision, part):
    asked = {}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **kw: asked.update(kw) or tmp_path
    )
    assert hub.fetch_dataset(f"hf://datasets/owner/name{end}") == tmp_path / part
    assert asked["revision"] == revision


@pytest.mark.parametrize(
    "address", ["hf://", "hf://datasets/name", "hf://spaces/a/b", "hf://datasets/a/b/../c"]
)
def test_a_wrong_address_is_refused_with_the_right_form(monkeypatch, address):
    for download in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, download, lambda *_, **__: "downloaded")
    with pytest.raises(CaptioningError, match="address has the form hf://owner/name"):
        hub.fetch_file(address, "model.safetensors")
    with pytest.raises(CaptioningError, match="address has the form hf://datasets/owner/name"):
        hub.fetch_dataset(address)


def test_the_cause_of_a_refusal_is_kept(monkeypatch):
    def gated(*_, **__):
        raise OSError("403 Client Error.\n\nCannot access gated repo.\nAsk for access.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    with pytest.raises(CaptioningError, match=r"gated repo\. Ask for access"):
        hub.fetch_file("hf://owner/name@refs/pr/2", "model.safetensors")

import importlib.util
import multiprocessing
import shutil
from pathlib import Path

import captioning
from tests.support import snapshot


def test_a_read_only_copy_trains_in_a_spawned_process(tiny, tmp_path, monkeypatch):
    """With no display and an empty HOME. Root may write anywhere, so the copy is compared too."""
    site = tmp_path / "site packages"
    shutil.copytree(Path(captioning.__file__).parent, site / "captioning")
    (tmp_path / "home").mkdir()
    for path in (site, *site.rglob("*")):
        path.chmod(0o555)
    before = snapshot(site)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    config = captioning.Config(**tiny | {"epochs": 1}, out="my run")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        summary = pool.apply(captioning.train, [config])
        assert pool.apply(importlib.util.find_spec, ["captioning"]).origin.startswith(str(site))
    assert summary["test"]["images"] == 7 and snapshot(site) == before

import pytest

from tests.support import picture


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate("abc"):
        picture(tmp_path / "set" / "images" / f"{name}.jpg", seed)
    return tmp_path / "set"

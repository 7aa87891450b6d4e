import shutil
import sys

import pytest

from captioning.training import final_evaluation
from tests.extend import parts


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with mine.py in it."""
    shutil.copy(parts.__file__, tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(final_evaluation, "OVERLAYS", 0)
    yield tmp_path
    for module in ("mine", "helpers"):
        sys.modules.pop(module, None)


@pytest.fixture
def quick(tiny):
    """Settings for a run of two steps an epoch."""
    return tiny | {"epochs": 1, "train_images": 8}

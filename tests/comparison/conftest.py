import pytest

from captioning.comparison import gallery
from captioning.viz import plots
from tests.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """They take most of a report's time. The pages that a module shares do have them."""
    monkeypatch.setattr(plots, "render", lambda *arguments, **options: b"")
    monkeypatch.setattr(gallery, "IN_SHEET", 0)

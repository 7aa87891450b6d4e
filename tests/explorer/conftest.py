import pytest

import captioning


@pytest.fixture(scope="session")
def models(runs):
    """A soft model, and a hard one whose name is markup."""
    names = {"soft": "soft", "<img src=x onerror=alert(1)>": "hard"}
    return {name: captioning.load(runs / kind) for name, kind in names.items()}


@pytest.fixture(scope="session")
def photo(toy):
    return toy / "scenes" / "0040.png"

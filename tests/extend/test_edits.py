"""A run knows which version of a plug-in's code it was trained with."""

import shutil
import sys
from pathlib import Path

import pytest

from captioning.runs.folder import Run
from captioning.system import plugins
from tests.support import rows, snapshot

TERM = """
from captioning.extend import LossTerm
from helpers import SIZE


class Term(LossTerm):
    def forward(self, trace, batch):
        return SIZE * 1 * (trace.mask + 0 * trace.log_prob).sum()
"""


@pytest.fixture(autouse=True)
def term(here):
    Path("mine.py").write_text(TERM)
    Path("helpers.py").write_text("SIZE = 1\n")


def edit(name):
    """Doubles the term, and leaves the file's size as it was."""
    Path(name).write_text(Path(name).read_text().replace("1", "2"))


@pytest.mark.parametrize("file", ["mine.py", "helpers.py"])
def test_after_an_edit_the_same_command_trains_the_new_code(cli, quick, file):
    assert cli("train", **quick, loss="mine:Term").code == 0
    (first,) = Path("runs").iterdir()
    before = snapshot(first)
    edit(file)
    outcome = cli("train", **quick, loss="mine:Term")
    assert "already finished" not in outcome.err and "has been edited" in outcome.err
    (second,) = set(Path("runs").iterdir()) - {first}
    assert [rows(run)[0]["Term"] for run in (first, second)] == [1, 2]
    assert "already finished" in cli("train", **quick, loss="mine:Term").err

    refused = cli("train", **quick, loss="mine:Term", out=first)
    assert refused.code == 1 and f"code of {file[:-3]} has changed" in refused.err
    assert snapshot(first) == before


def test_resume_mixes_two_versions_only_when_asked_and_says_so(cli, quick):
    assert cli("train", **quick, loss="mine:Term", out="run").code == 0
    before = snapshot(Path("run"))
    edit("mine.py")
    refused = cli("resume", "run", "--trust", epochs=2)
    assert refused.code == 1 and "--accept-edits" in refused.err
    assert snapshot(Path("run")) == before
    accepted = cli("resume", "run", "--trust", "--accept-edits", epochs=2)
    assert accepted.code == 0 and "mixes two versions of mine" in accepted.err
    assert Run(Path("run")).provenance()["plugin_edits"] == [{"step": 2, "modules": ["mine"]}]
    assert (
        "mixes two versions"
        in cli("train", **quick | {"epochs": 2}, loss="mine:Term", out="run").err
    )


def test_a_plug_in_that_was_only_installed_elsewhere_is_the_same(cli, quick, here, monkeypatch):
    assert cli("train", **quick, loss="mine:Term", out="run").code == 0
    (installed := here / "site-packages").mkdir()
    for module in ("mine", "helpers"):
        file = Path(shutil.move(f"{module}.py", installed))
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
        del sys.modules[module]
    monkeypatch.syspath_prepend(installed)
    shutil.move("run", "moved")
    outcome = cli("resume", "moved", "--trust", epochs=2)
    assert outcome.code == 0 and "mixes" not in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("OTHER = 1", "OTHER = 2", True),
        ("def helper", "\n\ndef helper", True),
        ("SIZE = 1", "SIZE = 2", False),
        ("x + 1", "x - 1", False),
        ("weight=1", "weight=2", False),
    ],
)
def test_a_notebooks_class_is_known_by_its_own_code(monkeypatch, old, new, same):
    cell = "SIZE = 1\nOTHER = 1\ndef helper(x): return x + 1\n"
    cell += "class Term:\n    def forward(self, weight=1): return SIZE * helper(weight)\n"

    def run(text):
        monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))
        exec(text, vars(sys.modules["__main__"]))
        return plugins.source_hashes(["__main__:Term"])

    assert (run(cell) == run(cell.replace(old, new))) == same

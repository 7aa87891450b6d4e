"""The course. Running it is opt-in, with the real-data tests, since it needs published weights."""

import os
import re
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).parents[1]
LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SOLUTIONS = dict(
    re.findall(
        r"### (\d\.\d)\n\n```python\n(.*?)```",
        (ROOT / "notebooks/solutions.md").read_text("utf-8"),
        re.DOTALL,
    )
)
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def exercises(notebook):
    """Each exercise's number, which is in its cell's metadata, and its check: the next cell."""
    cells = notebook.cells
    return {
        x.metadata.exercise: cells[n + 1] for n, x in enumerate(cells) if "exercise" in x.metadata
    }


def first_code(notebook):
    return next(cell.source for cell in notebook.cells if cell.cell_type == "code")


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def has_pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return any(kind.startswith("image/") for output in outputs for kind in output.get("data", {}))


def run_and_solve(notebook, folder):
    """Runs the lesson as it is given, then each solution and its check. Returns those checks."""
    solved = {number: new_code_cell(x.source) for number, x in exercises(notebook).items()}
    for number, check in solved.items():
        notebook.cells += [new_code_cell(SOLUTIONS[number]), check]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return solved


@pytest.mark.skipif(
    not os.environ.get("CAPTIONING_REAL_DATA"), reason="CAPTIONING_REAL_DATA is not set"
)
@each_lesson
def test_a_lesson_runs_and_its_solutions_pass(path, tmp_path):
    notebook = read(path)
    solved = run_and_solve(notebook, tmp_path)
    for number, unsolved in exercises(notebook).items():
        assert printed(unsolved) == "Not done yet.\n", number
        assert printed(solved[number]).endswith("Correct.\n"), number
    assert has_pictures(notebook)


@each_lesson
def test_a_lesson_is_committed_with_small_clean_outputs(path):
    notebook = read(path)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert has_pictures(notebook) and path.stat().st_size < 400_000
    for output in (output for cell in code for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"


def test_every_exercise_has_a_solution():
    assert [number for path in LESSONS for number in exercises(read(path))] == list(SOLUTIONS)


def test_the_first_cell_installs_the_package_only_where_it_is_missing(tmp_path, monkeypatch):
    (cell,) = {first_code(read(path)) for path in LESSONS}
    with_source = cell.replace('SOURCE = ""', 'SOURCE = "course.whl"')
    installed = []
    monkeypatch.setattr(subprocess, "check_call", lambda command: installed.append(command[-1]))
    exec(cell, {})
    assert not installed

    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.chdir(ROOT / "notebooks")
    exec(with_source, {})
    monkeypatch.chdir(tmp_path)
    exec(with_source, {})
    assert installed == [ROOT.resolve(), "course.whl"]
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        exec(cell, {})

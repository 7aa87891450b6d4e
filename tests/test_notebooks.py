"""The course. Running it is opt-in, with the real-data tests, since it needs published weights."""

import ast
import os
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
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
SHORTER = {
    r"STEPS = \d+": "STEPS = 10",
    r"SEEDS = \d+": "SEEDS = 2",
    r'"epochs": \d+': '"epochs": 1',
    r"limit=\d+": "limit=4",
}
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def exercises(notebook):
    """Each exercise's number, which is in its cell's metadata, and its check: the next cell."""
    cells = notebook.cells
    return {
        x.metadata.exercise: cells[n + 1] for n, x in enumerate(cells) if "exercise" in x.metadata
    }


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def has_pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return any(kind.startswith("image/") for output in outputs for kind in output.get("data", {}))


def run_and_solve(notebook, folder):
    """Runs the lesson with short trainings, then each solution and its check. Returns those."""
    for cell in code_cells(notebook):
        for pattern, shorter in SHORTER.items():
            cell.source = re.sub(pattern, shorter, cell.source)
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
    code = code_cells(notebook)
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert has_pictures(notebook) and path.stat().st_size < 400_000
    for output in (output for cell in code for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"


def test_every_exercise_has_a_solution():
    assert [number for path in LESSONS for number in exercises(read(path))] == list(SOLUTIONS)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda caption: 0.4,
        lambda caption: np.array([]),
        lambda caption: caption.confidence,
        lambda caption: np.exp(caption.word_log_probs.mean()),
        lambda caption: np.exp(caption.log_prob / len(caption.words)),
    ],
)
def test_exercise_1_3_refuses_a_wrong_answer(wrong):
    caption = SimpleNamespace(words=["a"], word_log_probs=np.zeros(1), log_prob=0, confidence=1)
    names = {"np": np, "SimpleNamespace": SimpleNamespace, "result": caption, "false": caption}
    names |= {"checking": nullcontext, "assert_allclose": np.testing.assert_allclose}
    check = exercises(read(LESSONS[0]))["1.3"].source
    exec(SOLUTIONS["1.3"] + check, names)
    with pytest.raises((AssertionError, AttributeError, TypeError)):
        exec(check, names | {"mean_probability": wrong})


def test_lessons_2_and_3_train_one_decoder():
    second, third = (
        {x.metadata.shared: x.source for x in read(path).cells if "shared" in x.metadata}
        for path in LESSONS[1:3]
    )
    assert second == third and "decoder" in second


@each_lesson
def test_a_legend_names_every_line(path):
    for cell in (cell for cell in code_cells(read(path)) if ".legend(" in cell.source):
        calls = (node for node in ast.walk(ast.parse(cell.source)) if isinstance(node, ast.Call))
        for call in calls:
            if getattr(call.func, "attr", "") in ("plot", "semilogx", "axhline", "bar"):
                assert "label" in [keyword.arg for keyword in call.keywords], ast.unparse(call)


def test_the_committed_comparisons_show_what_the_text_says():
    second, third, fourth = ("".join(map(printed, code_cells(read(x)))) for x in LESSONS[1:])
    right = {name: int(x) for name, x in re.findall(r"(.+): (\d+)% right", second + third)}
    assert right["soft"] > right["none"] + 20
    assert right["soft"] > right["moving average"] > right["no baseline"] + 20
    differences = re.findall(r"^\w+ - \w+ .*?([\d.]+) ± ([\d.]+)", fourth, re.MULTILINE)
    assert differences and all(float(margin) < 150 for _, margin in differences)
    assert any(float(gap) > 3 * float(margin) for gap, margin in differences)


def test_all_lessons_have_the_same_first_cell():
    """tests/test_colab.py runs it where the package is missing."""
    assert len({code_cells(read(path))[0].source for path in LESSONS}) == 1


@pytest.mark.parametrize(
    "path", [*LESSONS, ROOT / "tools/demo.py", ROOT / "tools/pictures.py"], ids=lambda x: x.stem
)
def test_only_public_names_are_imported(path):
    if path.suffix == ".py":
        code = path.read_text("utf-8")
    else:
        code = "\n".join(cell.source for cell in code_cells(read(path)))
    imports = re.findall(r"^\s*((?:from|import) captioning\b.*)", code, re.MULTILINE)
    public = r"import captioning|from captioning\.(extend import .*|data import scenes)"
    assert imports and all(re.fullmatch(public, line) for line in imports), imports

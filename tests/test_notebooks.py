"""Opt-in, with the real-data tests: the first notebook trains on scenes with published weights."""

import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.skipif(
    not os.environ.get("CAPTIONING_REAL_DATA"), reason="CAPTIONING_REAL_DATA is not set"
)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:  # the same code, on less work
        cell.source = cell.source.replace(
            "settings = {}", 'settings = {"epochs": 1, "image_size": 64}'
        )
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)

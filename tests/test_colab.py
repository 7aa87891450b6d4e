"""Starting from a notebook. tests/colab.py says what stands in for Colab."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.colab import PIP_WHEEL, ROOT, Colab, add_packages
from tests.support import flags
from tests.test_notebooks import LESSONS, code_cells, printed, read

INLINE = "module://matplotlib_inline.backend_inline"


@pytest.fixture
def colab(tmp_path, monkeypatch):
    if sys.platform != "linux" or not list(PIP_WHEEL.glob("pip-*.whl")):
        pytest.skip("the imitation needs Linux, and the wheel of pip that comes with Python")
    colab = Colab(tmp_path, monkeypatch)
    for module in ("ensurepip", "captioning"):
        imported = subprocess.run([colab.python, "-P", "-c", f"import {module}"], stderr=-1)
        assert b"ModuleNotFoundError" in imported.stderr
    return colab


def python_with_backend(backend, code):
    variables = os.environ | {"MPLBACKEND": backend}
    return subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split()


def test_a_backend_that_is_not_installed_is_no_obstacle_and_stays_set():
    code = (
        "import os; from captioning.viz import plots; figure, _ = plots.panels(1);"
        "print(plots.render(figure, 'pdf')[:4].decode(), os.environ['MPLBACKEND'])"
    )
    assert python_with_backend("not_installed", code) == ["%PDF", "not_installed"]


def test_the_callers_own_plots_keep_the_notebooks_backend():
    code = "import captioning.viz, matplotlib; print(matplotlib.get_backend())"
    assert python_with_backend(INLINE, code) == [INLINE]


def test_make_builds_an_environment_without_ensurepip(colab):
    project = colab.checkout(colab.content)
    subprocess.run(["make", "environment"], cwd=project, check=True)
    version = subprocess.check_output([project / ".venv/bin/pip", "--version"], text=True)
    assert str(project / ".venv") in version


def test_with_no_pip_at_all_make_names_the_remedies(colab, tmp_path):
    (tmp_path / "packages/pip").unlink()
    project = colab.checkout(colab.content)
    done = subprocess.run(["make", "demo"], cwd=project, capture_output=True, text=True)
    assert done.returncode and "apt install python3-venv" in done.stderr


@pytest.mark.slow
def test_make_and_the_command_train_from_a_kernel(colab, tiny, tmp_path):
    """The environment that make builds lacks the backend that the kernel's MPLBACKEND names."""
    project = colab.checkout(colab.content)
    subprocess.run(["make", "environment"], cwd=project, check=True)
    add_packages(project / ".venv/bin/python", tmp_path / "others", but=["matplotlib_inline"])
    arguments = shlex.join(flags(tiny | {"epochs": 1}))
    colab.run(
        f'!make train-soft ARGS="{arguments} --out soft"',
        "assert _exit_code == 0",
        f"!.venv/bin/captioning train hard {arguments} --out hard",
        "assert _exit_code == 0",
        "!.venv/bin/captioning report soft hard",
        "assert _exit_code == 0",
    )
    assert all(list((project / run / "figures/overlays").iterdir()) for run in ("soft", "hard"))


@pytest.mark.slow
def test_the_readmes_block_runs(colab, tiny, tmp_path):
    repository = colab.checkout(tmp_path / "a repository")
    for command in ("init -q", "add .", "-c user.name=test -c user.email= commit -qm Start"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True)
    readme = (ROOT / "README.md").read_text("utf-8")
    (block,) = re.findall(r"```python\n(REPOSITORY = .*?)```", readme, re.DOTALL)
    block = block.replace('REPOSITORY = ""', f"REPOSITORY = {str(repository)!r}")
    arguments = shlex.join(flags(tiny | {"epochs": 1}))
    block = block.replace("!make train-soft", f'!make train-soft ARGS="{arguments} --out run"')

    cell, _ = colab.run(block, "import captioning; captioning.load('run')")
    assert "image/png" in cell.outputs[-1].data
    assert "Requirement already satisfied: torch" in printed(cell)
    assert printed(cell).count("Successfully installed show-attend-tell") == 1
    assert not (colab.content / "show-attend-tell/.venv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["in a checkout", "elsewhere"])
def test_a_lessons_first_cell_installs_the_package_once(colab, tmp_path, place):
    first = code_cells(read(LESSONS[0]))[0].source
    project = colab.checkout(tmp_path / "a checkout")
    folder = project if place == "in a checkout" else colab.content
    if place == "elsewhere":
        with pytest.raises(Exception, match=r"RuntimeError.*Set SOURCE"):
            colab.run(first)
        first = first.replace('SOURCE = ""', f"SOURCE = {str(project)!r}")

    installing, _ = colab.run(first, "from captioning import Config", folder=folder)
    again, where = colab.run(first, "import captioning; print(captioning.__file__)")
    assert printed(installing) and not printed(again)
    assert printed(where).startswith(str(tmp_path / "usr"))


@pytest.mark.slow
def test_make_stops_if_the_current_environments_torch_is_too_old(colab):
    project = colab.checkout(colab.content)
    setup = project / "setup.cfg"
    setup.write_text(re.sub(r"torch>=.*", "torch>=99", setup.read_text()))
    command = ["make", "install", "VENV=none"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.returncode and "It was told to keep torch==" in done.stderr

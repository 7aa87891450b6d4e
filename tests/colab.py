"""An imitation of Colab: a Python without ensurepip, with torch installed, and a Jupyter kernel.

Its packages are links to this environment's, so nothing large is installed. pip is cut off from
every index, and therefore cannot upgrade, and so delete, anything behind those links.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
PIP_WHEEL = Path(
    sysconfig.get_config_var("WHEEL_PKG_DIR") or STANDARD_LIBRARY / "ensurepip/_bundled"
)


def link_all(source, target, but=()):
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if not any(word in path.name for word in but):
            (target / path.name).symlink_to(path)


def add_packages(python, links, but=()):
    """Lets `python` import this environment's packages, except the project and those named."""
    link_all(Path(sysconfig.get_path("purelib")), links, ("show_attend_tell", "captioning", *but))
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    site = Path(subprocess.check_output(ask, text=True).strip())
    site.mkdir(parents=True, exist_ok=True)
    (site / "links.pth").write_text(str(links))


class Colab:
    def __init__(self, folder, monkeypatch):
        self.content = folder / "content"  # where a notebook starts
        self.content.mkdir()
        self.python = folder / "usr/bin/python3"
        self.python.parent.mkdir(parents=True)
        shutil.copy(Path(sys.executable).resolve(), self.python)
        library = folder / "usr" / STANDARD_LIBRARY.relative_to(sys.base_prefix)
        link_all(STANDARD_LIBRARY, library, but=("ensurepip", "-packages", "EXTERNALLY-MANAGED"))
        for shared in STANDARD_LIBRARY.parent.glob("libpython*"):
            (library.parent / shared.name).symlink_to(shared)

        for name in list(os.environ):
            if name.startswith(("PIP_", "MAKE")) or name in ("PYTHONPATH", "MPLBACKEND"):
                monkeypatch.delenv(name)
        for name in ("VENV", "PYTHON", "ARGS", "DATA", "TORCH_BUILD"):  # of an outer `make test`
            monkeypatch.delenv(name, raising=False)
        variables = {
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(PIP_WHEEL),
            "PIP_NO_BUILD_ISOLATION": "0",  # to pip, 0 here means "do not isolate"
            "JUPYTER_PATH": str(folder / "jupyter"),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        add_packages(self.python, folder / "packages")

        kernel = folder / "jupyter/kernels/colab/kernel.json"
        kernel.parent.mkdir(parents=True)
        command = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel.write_text(json.dumps({"argv": command, "display_name": "", "language": "python"}))

    def checkout(self, folder):
        """Copies into `folder` what is needed to install the project."""
        for name in ("captioning", "tools"):
            shutil.copytree(ROOT / name, folder / name)
        for name in ("Makefile", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder)
        return folder

    def run(self, *sources, folder=None):
        """Runs the cells in a new kernel, and returns them with their outputs."""
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        place = {"metadata": {"path": folder or self.content}}
        NotebookClient(notebook, kernel_name="colab", timeout=600, resources=place).execute()
        return notebook.cells

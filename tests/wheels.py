"""The package as a user gets it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def installed_from_wheels(folder, *others):
    """Builds and installs ours and the `others` in `folder`. Gives the environment to use them."""
    package = folder / "source"
    shutil.copytree(ROOT / "captioning", package / "captioning")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, package)
    for source in (package, *(shutil.copytree(other, folder / other.name) for other in others)):
        build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source]
        subprocess.run(build, check=True, capture_output=True)
    install = ["pip", "install", "--no-index", "--no-deps", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", *install, *folder.glob("*.whl")], check=True)
    return os.environ | {"PYTHONPATH": str(folder / "site")}

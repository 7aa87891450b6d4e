"""Runs tests with exactly the oldest dependencies that setup.cfg allows, torch included.

    python -m tests.floors [PYTEST ARGUMENTS]

The old versions go into a temporary environment. It can see this environment's packages, so the
test tools, and those of torch's CUDA libraries that both versions share, are not installed twice.
It needs the network and a few gigabytes of disk, and so is not part of `make test`.
"""

import configparser
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

USUAL = [  # the readers, duplicates, downloads, the decoder, training, timm and the Hub
    "tests/data/test_copies.py",
    "tests/data/test_download.py",
    "tests/data/test_fields.py",
    "tests/encoders/test_timm.py",
    "tests/model/test_decoder.py",
    "tests/system/test_devices.py",
    "tests/system/test_hub.py",
    "tests/training/test_preparation.py",
    "tests/cli/test_sharing.py::test_export_and_the_hub",
]
# Fails if a package is not at its floor, or if requests warns that it does not support chardet's.
VERIFY = """
import sys
from importlib.metadata import version
import requests
from packaging.requirements import Requirement

for floor in map(Requirement, sys.argv[1:]):
    assert version(floor.name) in floor.specifier, f"{version(floor.name)} is not {floor}"
"""


def main(arguments):
    setup = configparser.ConfigParser()
    setup.read("setup.cfg")
    floors = setup["options"]["install_requires"].replace(">=", "==").split()
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        site = sysconfig.get_path("purelib", "venv", {"base": folder})
        Path(site, "outer.pth").write_text(sysconfig.get_path("purelib"))
        python = Path(folder, "bin", "python")
        install = ["pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts", *floors]
        subprocess.run([python, "-m", *install], check=True)
        subprocess.run([python, "-W", "error", "-c", VERIFY, *floors], check=True)
        # A newer version, outside, may declare a plug-in that the older one lacks.
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [python, "-m", "pytest", "-q", *(arguments or USUAL)]
        return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

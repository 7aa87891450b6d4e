"""Runs tests with exactly the oldest dependencies that setup.cfg allows.

    python -m tests.floors [PYTEST ARGUMENTS]

They go into a temporary environment, which takes torch, torchvision and the test tools from this
one. It needs the network, and so is not part of `make test`.
"""

import configparser
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

USUAL = [  # a minute's worth: the readers, copies, the command line, timm and the Hub
    "tests/data/test_copies.py",
    "tests/data/test_fields.py",
    "tests/encoders/test_timm.py",
    "tests/system/test_hub.py",
    "tests/cli/test_sharing.py::test_export_and_the_hub",
]


def main(arguments):
    (setup := configparser.ConfigParser()).read("setup.cfg")
    needs = setup["options"]["install_requires"].split()
    floors = [need.replace(">=", "==") for need in needs if not need.startswith("torch")]
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        site = sysconfig.get_path("purelib", "venv", {"base": folder})
        Path(site, "outer.pth").write_text(sysconfig.get_path("purelib"))
        python = Path(folder, "bin", "python")
        install = ["pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts", *floors]
        subprocess.run([python, "-m", *install], check=True)
        # A newer version, outside, may declare a plug-in that the older one lacks.
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [python, "-m", "pytest", "-q", *(arguments or USUAL)]
        return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

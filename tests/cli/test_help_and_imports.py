"""The help, the public names, and what importing the package does."""

import os
import re
import subprocess
import sys

import pytest

import captioning
from captioning.cli import COMMANDS
from captioning.config.settings import TABLE, flag
from captioning.system.process import OPENMP_WAITING


def test_help_never_imports_torch():
    script = f"""
import contextlib, sys
from captioning.cli import main
for command in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
main(["train", "--help-all"])
assert "torch" not in sys.modules
"""
    assert "--batch-size" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize(
    ("own", "policy"),
    [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE"), ({"GOMP_SPINCOUNT": "9"}, "None")],
)
def test_idle_threads_sleep_unless_the_user_has_chosen(toy, own, policy):
    """OpenMP reads the setting when torch is imported, which `data` does not even need to do."""
    script = f"""
import os, sys
from captioning.cli import main
assert main(["data", {str(toy)!r}]) == 0 and "torch" not in sys.modules
print(os.environ.get("OMP_WAIT_POLICY"))
"""
    environment = {k: x for k, x in os.environ.items() if k not in OPENMP_WAITING} | own
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert printed.splitlines()[-1] == policy


def test_the_help_of_train_fits_a_screen_and_leads_to_every_flag(cli):
    short, whole = cli("train", "--help").out, cli("train", "--help-all").out
    assert len(short.splitlines()) <= 50 and max(map(len, short.splitlines())) <= 100
    assert all(name in short for name in ("--data", "--preset", "--estimator", "--help-all"))
    listed = set(re.findall(r"^  (--[\w-]+)", whole, re.MULTILINE))
    assert listed >= {flag(name) for name in TABLE if name != "attention"}
    assert len(re.findall(r"^\S.*:\n  --", whole, re.MULTILINE)) > 4  # named groups


def test_the_public_names():
    released = "Caption Captioner CaptioningError Config evaluate load report resume score train"
    names = sorted(f"{released} faithfulness prepare Setup".split())
    assert [getattr(captioning, name).__name__ for name in captioning.__all__] == names


@pytest.mark.slow
def test_the_package_leaves_globals_as_it_found_them(runs, toy):
    script = f"""
import importlib, logging, pkgutil, sys
from PIL import Image
log = logging.getLogger("captioning")
state = lambda: (Image.MAX_IMAGE_PIXELS, log.handlers[:], log.level, log.propagate, sys.path[:])
import torch, torchvision
before = state()
import captioning
for module in pkgutil.walk_packages(captioning.__path__, "captioning."):
    importlib.import_module(module.name)
assert state() == before
captioning.evaluate({str(runs / "soft")!r}, out=sys.argv[1])
captioning.load({str(runs / "soft")!r}).caption({str(toy / "scenes" / "0001.png")!r})
assert state() == before
"""
    command = [sys.executable, "-c", script, toy.parent / "globals"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Predictions:" in done.stderr  # with no logging set up, progress still shows

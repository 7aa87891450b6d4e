"""Which torch `make install` takes, and when. pip is replaced by a record of its commands."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from tools import install

CPU_INDEX = "--index-url https://download.pytorch.org/whl/cpu"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A Linux machine with an empty environment. `make()` returns the pip commands that it ran."""
    machine = SimpleNamespace(online=True, torch=[])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "setup.cfg").write_text("first")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(install, "stamp_folder", lambda current: tmp_path / "environment")
    monkeypatch.setattr(install, "installed_torch", lambda: machine.torch)

    def run(command, real=subprocess.run, **options):
        if "pip" not in command:
            return real(command, **options)
        machine.commands.append(" ".join(command[4:]))
        if machine.online:
            machine.torch = machine.torch or ["torch==9"]
        return SimpleNamespace(returncode=0 if machine.online else 1)

    def make(*flags):
        machine.commands = []
        monkeypatch.setattr(sys, "argv", ["install.py", *flags])
        install.main()
        return machine.commands

    def add_program(name, code=0):
        (tmp_path / name).write_text(f"#!/bin/sh\nexit {code}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setattr(subprocess, "run", run)
    machine.make, machine.add_program = make, add_program
    return machine


def test_with_no_gpu_it_takes_the_cpu_build_and_installs_again_only_for_a_change(machine, tmp_path):
    machine.add_program("nvidia-smi", code=9)
    torch, project = machine.make()
    assert torch.endswith(CPU_INDEX) and project == "-e . torch==9"
    assert machine.make() == []
    (tmp_path / "setup.cfg").write_text("second")
    assert machine.make() == [project]
    assert machine.make("--dev") == ["-e .[dev] torch==9"]


@pytest.mark.parametrize("program", ["nvidia-smi", "sbatch", "qsub", "bsub"])
def test_a_gpu_machine_or_a_login_node_takes_the_cuda_build(machine, program):
    machine.add_program(program)
    assert machine.make() == ["-e ."]


def test_a_guessed_cpu_build_is_replaced_when_a_gpu_appears(machine):
    machine.make()
    machine.add_program("nvidia-smi")
    machine.online = False
    with pytest.raises(SystemExit, match=r"TORCH_BUILD=pypi.*login node"):
        machine.make()
    machine.online = True
    assert machine.make()[0] == "--force-reinstall torch torchvision"
    assert machine.make() == []


def test_a_build_that_was_asked_for_is_kept(machine):
    machine.add_program("nvidia-smi")
    machine.make()
    assert machine.make("--torch-build", "cpu")[0].endswith(CPU_INDEX)
    assert machine.make("--torch-build", "cpu") == machine.make() == []


def test_the_current_environments_torch_is_never_replaced(machine):
    machine.torch = ["torch==2.11.0+cu128"]
    assert machine.make("--current") == ["-e . torch==2.11.0+cu128"]
    machine.add_program("nvidia-smi")
    assert machine.make("--current") == []


def test_a_failed_installation_is_tried_again(machine):
    machine.online = False
    with pytest.raises(SystemExit, match="could not be installed"):
        machine.make()
    machine.online = True
    assert machine.make()[-1].startswith("-e .")

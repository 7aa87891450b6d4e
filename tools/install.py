"""Installs the project into the Python that runs this file. `make install` calls it.

It does nothing unless setup.cfg has changed or another build of torch is needed, so make can call
it before every target. It runs before any dependency is there, and so uses only the standard
library.
"""

import argparse
import fcntl
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

SETUP = Path("setup.cfg")
TORCH = ["torch", "torchvision"]
TORCH_INDEX = "https://download.pytorch.org/whl"
# A machine that can submit jobs is a cluster's login node. It has no GPU, but its jobs will.
SCHEDULERS = ("sbatch", "qsub", "bsub", "condor_submit", "oarsub", "flux")
# Kept in place of a build's name when we chose the CPU build ourselves, and so may replace it.
GUESSED_CPU = "cpu, as there was no GPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dev", action="store_true", help="also install the tools for testing")
    parser.add_argument("--torch-build", default="", help="pypi, cpu, or a name such as cu126")
    parser.add_argument("--current", action="store_true", help="the environment is the user's own")
    flags = parser.parse_args()

    stamps = stamp_folder(flags.current)
    stamps.mkdir(parents=True, exist_ok=True)
    # The stamp is a copy of setup.cfg as it was when the project was installed.
    project_stamp = stamps / (".installed-dev" if flags.dev else ".installed")
    torch_stamp = stamps / ".torch-build"

    def up_to_date() -> bool:
        wrong_torch = build_to_change_to(flags.torch_build, read(torch_stamp))
        return not wrong_torch and read(project_stamp) == read(SETUP)

    if up_to_date():
        return
    with (stamps / ".install-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a cluster may start many jobs on one environment at once
        if up_to_date():
            return
        install_torch(flags.torch_build, torch_stamp)
        install_project(flags.dev, keep_torch=flags.current or torch_stamp.exists())
        shutil.copyfile(SETUP, project_stamp)


def stamp_folder(current: bool) -> Path:
    """Returns where to record what is installed: in the environment, so that both go together."""
    if not current:
        return Path(sys.prefix)
    packages = sysconfig.get_path("purelib")
    if not os.access(packages, os.W_OK):
        packages = site.getusersitepackages()  # as pip does
    return Path(packages, ".show-attend-tell")


def read(path: Path) -> str:
    return path.read_text("utf-8") if path.exists() else ""


def gpu_is_likely() -> bool:
    """Whether this machine has an NVIDIA GPU, or submits jobs to machines that may have one."""
    if any(map(shutil.which, SCHEDULERS)):
        return True
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0


def build_to_change_to(asked: str, installed: str) -> str | None:
    """Returns the build of torch that must be installed now, or None if nothing must change."""
    if asked:
        return asked if asked != installed else None
    return "pypi" if installed == GUESSED_CPU and gpu_is_likely() else None


def install_torch(asked: str, stamp: Path) -> None:
    """Installs a particular build of torch, if one is needed. Otherwise pip will take PyPI's."""
    build = build_to_change_to(asked, read(stamp))
    if build:
        print(f"Installing the {build} build of torch.", flush=True)
        # pip downloads everything before it removes anything, so a failure leaves the old torch.
        if not pip_install("--force-reinstall", *TORCH, build=build):
            sys.exit(
                f"The {build} build of torch could not be installed. If this machine has no "
                f"network, run `make install TORCH_BUILD={build}` on one that has, such as the "
                "cluster's login node. docs/installing.md lists the builds."
            )
        stamp.write_text(build, "utf-8")
    elif sys.platform == "linux" and not installed_torch() and not gpu_is_likely():
        print("No NVIDIA GPU was found, so trying torch's much smaller CPU build.", flush=True)
        if pip_install("--retries", "0", "--timeout", "10", *TORCH, build="cpu", quiet=True):
            stamp.write_text(GUESSED_CPU, "utf-8")
        else:
            print("Its index cannot be reached, so PyPI's build will be used.", flush=True)


def installed_torch() -> list[str]:
    """Returns requirements for exactly the torch and torchvision that are installed, if any."""
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in TORCH)
    return [f"{name}=={package.version}" for name, package in found if package]


def install_project(dev: bool, keep_torch: bool) -> None:
    """With `keep_torch`, pip may not replace the installed torch, which may be a special build."""
    kept = installed_torch() if keep_torch else []
    if pip_install("-e", ".[dev]" if dev else ".", *kept):
        return
    message = "The project could not be installed. pip's reason is above."
    if kept:
        message += (
            f" It was told to keep {' and '.join(kept)}. If setup.cfg needs a newer torch, "
            "upgrade it, or let make build a new environment: delete .venv and leave out VENV."
        )
    sys.exit(message)


def pip_install(*arguments: str, build: str = "pypi", quiet: bool = False) -> bool:
    """Runs `pip install` on the index that has this build of torch, and returns its success."""
    command = [sys.executable, "-m", "pip", "install", *arguments]
    variables = dict(os.environ)
    if build != "pypi":
        command += ["--index-url", f"{TORCH_INDEX}/{build}"]
        # Shut out pip's other sources, or it may pair a CPU torch with a CUDA torchvision.
        variables.update(PIP_CONFIG_FILE=os.devnull, PIP_EXTRA_INDEX_URL="", PIP_FIND_LINKS="")
    errors = subprocess.DEVNULL if quiet else None
    return subprocess.run(command, env=variables, stderr=errors).returncode == 0


if __name__ == "__main__":
    main()

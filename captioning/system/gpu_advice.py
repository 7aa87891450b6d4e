"""Explains why torch cannot use a machine's NVIDIA GPU, and how to put that right."""

import os
import re
import subprocess

import torch

from captioning.system.errors import one_line

BUILDS = "https://pytorch.org/get-started/locally"
# The oldest NVIDIA driver that runs each major version of CUDA.
OLDEST_DRIVER = {12: 525, 13: 580}
# PyPI's torch is built for CUDA 13, which left out GPUs before Turing. This build still has them.
OLDER_BUILD = "cu126"
_LISTED = re.compile(r".+, \d+\.")  # as in "Tesla T4, 550.54.15"


def why_unusable(error: str | None = None) -> str | None:
    """Returns the cause and the remedy as sentences, or None if there is no sign of a GPU.

    `error` is what torch raised on the GPU. Without it, torch has found no GPU at all.
    """
    answered, answer = _ask_the_driver()
    if not answered:
        if error:
            return f"torch says: {error}. To use the GPU, update its driver, or see {BUILDS}."
        if not answer or "No devices were found" in answer:
            return None
        return (
            f"NVIDIA's driver is not working. nvidia-smi says: {answer.rstrip('.')}. If this "
            "machine has a GPU, restart it, and if that does not help, install the driver again."
        )

    gpu, _, driver = answer.splitlines()[0].rpartition(", ")
    if not torch.version.cuda:
        return (
            f"This machine's GPU is {gpu}, but torch {torch.__version__} was built without CUDA. "
            f"To use the GPU, {_how_to_install('pypi')}."
        )
    needed = OLDEST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    installed = int(driver.partition(".")[0])
    if installed < needed:
        remedy = f"update the driver to version {needed} or later"
        if installed >= OLDEST_DRIVER[12]:
            remedy += f", or {_how_to_install(OLDER_BUILD)}"
        return (
            f"This torch was built for CUDA {torch.version.cuda}, and the driver of the {gpu}, "
            f"version {driver}, is too old for that. To use the GPU, {remedy}."
        )
    if error and "no kernel image" in error:
        # A CUDA 13 build lacks old GPUs, and a CUDA 12 build lacks the newest ones.
        build = OLDER_BUILD if needed >= OLDEST_DRIVER[13] else "pypi"
        return (
            f"This torch was built for CUDA {torch.version.cuda}, and has no code for the {gpu}. "
            f"To use the GPU, {_how_to_install(build)}."
        )
    if error:
        return (
            f"torch says of the {gpu}: {error}. Run nvidia-smi to see whether another program "
            "is holding the GPU."
        )
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return (
            f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} hides the {gpu} from "
            "torch. To use the GPU, unset that variable or, on a cluster, request one for the job."
        )
    return (
        f"nvidia-smi lists the {gpu}, but torch finds no GPU. To see CUDA's own reason, run: "
        'python -c "import torch; torch.cuda.init()"'
    )


def _ask_the_driver() -> tuple[bool, str]:
    """Returns whether nvidia-smi listed a GPU, and its "name, driver" lines or its complaint."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except OSError:  # it is not installed
        return False, ""
    except subprocess.TimeoutExpired as error:
        return False, one_line(error)
    if done.returncode == 0 and _LISTED.match(done.stdout):
        return True, done.stdout
    return False, " ".join((done.stdout + done.stderr).split())


def _how_to_install(build: str) -> str:
    index = "" if build == "pypi" else f" --index-url https://download.pytorch.org/whl/{build}"
    with_pip = f"pip install --force-reinstall torch torchvision{index}"
    if build == "pypi" and os.name == "nt":  # PyPI's torch for Windows has no CUDA
        return f"install a CUDA build of torch from {BUILDS}"
    return f"run `make install TORCH_BUILD={build}` or, without make, `{with_pip}`"

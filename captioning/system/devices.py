"""Where the work is done, and in what precision."""

import functools
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from captioning.system.console import log
from captioning.system.errors import CaptioningError

Precision = Literal["fp32", "bf16"]
CPU = torch.device("cpu")
INSTALL_ADVICE = "install a build of torch for it from https://pytorch.org/get-started/locally"


def choose_device(name: str = "auto") -> torch.device:
    """The named device, or the best that works. Under `torchrun` each process gets its own GPU."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, number = (present[0] if name == "auto" else name).partition(":")
    if name == "auto" and kind == "cpu" and not torch.version.cuda and shutil.which("nvidia-smi"):
        log.warning("Using the CPU, as this torch has no CUDA. To use the GPU, %s.", INSTALL_ADVICE)
    if kind == "cuda" and number and processes > 1:
        raise CaptioningError(
            f"--device {name} would put all of torchrun's processes on one GPU. Give --device "
            "cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if kind == "cuda" and not number and counts[kind]:
        number = os.environ.get("LOCAL_RANK", "0")
    if kind == "cuda" and 0 < counts[kind] < processes:
        raise CaptioningError(
            f"torchrun started {processes} processes here, and each needs a GPU of its own. Give "
            f"it --nproc-per-node {counts[kind]}, or train with --device cpu."
        )
    if not (number := number or "0").isdecimal() or int(number) >= counts.get(kind, 0):
        no_cuda = kind == "cuda" and not counts[kind] and not torch.version.cuda
        raise CaptioningError(
            f"There is no device {kind}:{number} here. Give --device one of: {', '.join(present)}."
            + f" This torch has no CUDA: if there is a GPU, {INSTALL_ADVICE}." * no_cuda
        )
    device = torch.device(kind, int(number)) if kind == "cuda" else torch.device(kind)
    if not (fault := _probe(device)):
        return device
    remedy = f" To use the GPU, update its driver or {INSTALL_ADVICE}." * (kind == "cuda")
    if name != "auto":
        raise CaptioningError(
            f"--device {name} cannot be used: {fault}. Give --device cpu.{remedy}"
        )
    log.warning("Using the CPU, as %s cannot be used: %s.%s", device, fault, remedy)
    return torch.device("cpu")


def _probe(device: torch.device) -> str | None:
    """Why `device` fails, if it does. torch counts a GPU even if it cannot run on it."""
    if device.type == "mps" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return "torchrun's processes cannot exchange gradients on it"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).strip().splitlines()[0].rstrip(".")
    return None


def choose_precision(name: str, device: torch.device) -> Precision:
    if name not in ("auto", "fp32", "bf16"):
        raise CaptioningError(f"--precision cannot be {name!r}. Choose from: auto, fp32, bf16.")
    if name == "bf16" and not has_bf16(device):
        log.warning("This %s has no bf16 of its own, and emulating it is slow.", device.type)
    return "bf16" if name == "bf16" or (name == "auto" and has_bf16(device)) else "fp32"


@functools.cache
def has_bf16(device: torch.device) -> bool:
    """Natively: a GPU from Ampere on, or a processor with AVX-512 BF16 or AMX."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()  # every processor with AMX has this too
    )


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Under bf16, matrix products take and give bf16. The weights stay in fp32."""
    enabled = precision == "bf16"
    with without_tf32(), torch.autocast(device.type if enabled else "cpu", torch.bfloat16, enabled):
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Left to itself, cuDNN would round fp32 convolutions and LSTMs to TF32."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seeds the CPU's generator and the device's, and gives the caller's states back afterwards."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        yield


def for_products(x: torch.Tensor) -> torch.Tensor:
    """`x` in the type that autocast, if it is on, would give it for a matrix product."""
    kind = x.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if enabled else x


def full_precision(x: torch.Tensor) -> torch.autocast:
    """Turns autocast off where `x` is."""
    kind = x.device.type
    return torch.autocast(kind if torch.amp.is_autocast_available(kind) else "cpu", enabled=False)

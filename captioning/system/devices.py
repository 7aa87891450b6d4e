"""Chooses the device and the floating-point precision, and controls what is random in a pass."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from captioning.system import gpu_advice
from captioning.system.console import log
from captioning.system.errors import CaptioningError

Precision = Literal["fp32", "bf16"]
CPU = torch.device("cpu")


def choose_device(name: str = "auto") -> torch.device:
    """Returns the named device. "auto" is CUDA if it works, else MPS, else the CPU.

    If "auto" has to pass over a GPU, it says why. Under `torchrun`, each process gets its own GPU.
    """
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, number = (present[0] if name == "auto" else name).partition(":")
    if kind == "cuda" and counts[kind]:
        number = _gpu_of_this_process(number, counts[kind])
    number = number or "0"
    if not number.isdecimal() or int(number) >= counts.get(kind, 0):
        message = f"There is no device {kind}:{number} here. Give --device one of: "
        message += f"{', '.join(present)}."
        if kind == "cuda" and not counts[kind]:
            message += f" {gpu_advice.why_unusable() or 'No NVIDIA GPU was found.'}"
        raise CaptioningError(message)

    device = torch.device(kind, int(number)) if kind == "cuda" else torch.device(kind)
    if name == "auto" and kind == "cpu":
        reason = gpu_advice.why_unusable()
    else:
        reason = _why_it_fails(device)
    if reason is None:
        return device
    if name != "auto":
        raise CaptioningError(f"--device {name} cannot be used. {reason} Or give --device cpu.")
    _warn_once(f"Using the CPU, which is much slower than a GPU. {reason}")
    return CPU


def _gpu_of_this_process(asked: str, gpus: int) -> str:
    """Returns the GPU number that was asked for, or else the one that matches this local rank."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if asked and processes > 1:
        raise CaptioningError(
            f"--device cuda:{asked} would put all of torchrun's processes on one GPU. Give "
            "--device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if gpus < processes:
        raise CaptioningError(
            f"torchrun started {processes} processes here, and each needs a GPU of its own. Give "
            f"it --nproc-per-node {gpus}, or train with --device cpu."
        )
    return asked or os.environ.get("LOCAL_RANK", "0")


def _why_it_fails(device: torch.device) -> str | None:
    """Runs one small operation on `device`, and returns None if it works, or else the reason.

    Counting is not enough, because torch also counts a GPU that it cannot run on.
    """
    if device.type == "mps" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return "torchrun's processes cannot exchange gradients on MPS."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        if device.type == "cuda":
            return gpu_advice.why_unusable(first_line)
        return f"torch says of {device}: {first_line}."
    return None


@functools.cache
def _warn_once(message: str) -> None:
    """One command chooses its device several times, and should say this only once."""
    log.warning("%s", message)


def choose_precision(name: str, device: torch.device) -> Precision:
    """Returns the named precision. "auto" is bf16 where the hardware supports it, else fp32."""
    if name not in ("auto", "fp32", "bf16"):
        raise CaptioningError(f"--precision cannot be {name!r}. Choose from: auto, fp32, bf16.")
    if name == "bf16" and not has_bf16(device):
        log.warning("This %s has no hardware for bf16, so fp32 would be faster.", device.type)
    return "bf16" if name == "bf16" or (name == "auto" and has_bf16(device)) else "fp32"


@functools.cache
def has_bf16(device: torch.device) -> bool:
    """Whether the hardware supports bf16: a GPU from Ampere on, or a CPU with AVX-512 BF16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()  # every processor with AMX has this too
    )


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Runs the block in `precision`. In bf16, matrix products use it and weights stay in fp32."""
    enabled = precision == "bf16"
    with without_tf32(), torch.autocast(device.type if enabled else "cpu", torch.bfloat16, enabled):
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Stops cuDNN from rounding fp32 convolutions and LSTMs to TF32, as it does by default."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seeds the random generators of the CPU and `device`, and restores them after the block."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        yield


@contextmanager
def in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off, and afterwards puts each layer back in its own mode."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


def for_products(x: torch.Tensor) -> torch.Tensor:
    """Casts `x` to the dtype that autocast uses for matrix products, if autocast is on."""
    kind = x.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if enabled else x


def full_precision(x: torch.Tensor) -> torch.autocast:
    """Returns a context that turns autocast off on the device that holds `x`."""
    kind = x.device.type
    return torch.autocast(kind if torch.amp.is_autocast_available(kind) else "cpu", enabled=False)

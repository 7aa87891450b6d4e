"""Choosing a device and a precision. The GPUs here are stand-ins."""

import re
from types import SimpleNamespace

import pytest
import torch

import captioning
from captioning import CaptioningError
from captioning.runs.folder import Run
from captioning.system import devices
from captioning.training import loop
from tests.training.test_interruptions import Crash, assert_same


@pytest.fixture
def machine(monkeypatch):
    devices._warn_once.cache_clear()

    def pretend(cuda=0, mps=False, fault=None, processes=1):
        def ones(*_, device):
            if fault and device.type != "cpu":
                raise RuntimeError(fault)
            return torch.zeros(1)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
        monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch, "ones", ones)
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            monkeypatch.setenv(name, str(processes))
        monkeypatch.setenv("LOCAL_RANK", str(processes - 1))

    return pretend


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the PATH that gives this answer. Until then there is none."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(answer, code=0):
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{answer}"\nexit {code}\n')
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nMore lines"
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


@pytest.mark.parametrize(
    ("cuda", "listed", "counted", "fault", "expected"),
    [
        (None, "Tesla T4, 580.82.07", 0, None, "Tesla T4.*without CUDA.*TORCH_BUILD=pypi"),
        ("13.0", "Tesla T4, 550.54.15", 0, None, "550.54.15, is too old.*580.*whl/cu126"),
        ("13.0", "Tesla T4, 550.54.15", 1, OLD_DRIVER, "550.54.15, is too old.*580.*whl/cu126"),
        ("13.0", "Tesla T4, 470.57.02", 1, OLD_DRIVER, r"too old.*version 580 or later\."),
        ("13.0", "Tesla V100, 580.82.07", 1, NO_KERNEL, "no code for the Tesla V100.*=cu126"),
        ("12.6", "NVIDIA B200, 580.82.07", 1, NO_KERNEL, "no code for the NVIDIA B200.*=pypi"),
        ("13.0", "Tesla T4, 580.82.07", 1, BUSY, "busy or unavailable.*another program"),
        ("13.0", "Tesla T4, 580.82.07", 0, None, "torch finds no GPU.*torch.cuda.init"),
        ("13.0", None, 1, NO_KERNEL, r"on the device\. To use the GPU, update its driver"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained_once(
    machine, nvidia_smi, monkeypatch, caplog, cuda, listed, counted, fault, expected
):
    machine(cuda=counted, fault=fault)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    if listed:
        nvidia_smi(listed)
    assert devices.choose_device().type == devices.choose_device().type == "cpu"
    (message,) = caplog.messages
    assert re.search(expected, message)
    with pytest.raises(CaptioningError, match=expected):
        devices.choose_device("cuda")


def test_a_broken_driver_and_a_hidden_gpu_are_explained(machine, nvidia_smi, monkeypatch, caplog):
    machine()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    nvidia_smi("Failed to initialize NVML: Driver/library version mismatch", code=18)
    devices.choose_device()
    nvidia_smi("Tesla T4, 580.82.07")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.choose_device()
    broken, hidden = caplog.messages
    assert "version mismatch" in broken and "CUDA_VISIBLE_DEVICES='' hides the Tesla T4" in hidden


def test_nothing_is_said_without_a_gpu_or_if_the_cpu_is_asked_for(machine, nvidia_smi, caplog):
    machine()
    devices.choose_device()
    nvidia_smi("No devices were found", code=6)
    devices.choose_device()
    nvidia_smi("Tesla T4, 470.57.02")
    devices.choose_device("cpu")
    assert not caplog.messages


def test_train_explains_the_gpu_before_it_reads_the_data(cli, tiny, nvidia_smi, monkeypatch):
    devices._warn_once.cache_clear()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    nvidia_smi("Tesla T4, 550.54.15")
    outcome = cli("train", "soft", **tiny | {"device": "auto", "data": "no such folder"})
    assert outcome.err.index("TORCH_BUILD=cu126") < outcome.err.index("no such folder")


def test_full_precision_turns_autocast_off_on_a_mac():
    with torch.autocast("mps", torch.float16):
        assert torch.is_autocast_enabled("mps")
        with devices.full_precision(SimpleNamespace(device=torch.device("mps"))):
            assert not torch.is_autocast_enabled("mps")


def test_each_process_needs_a_gpu(machine):
    machine(cuda=2, processes=2)
    assert devices.choose_device() == torch.device("cuda", 1)
    with pytest.raises(CaptioningError, match="Give --device cuda,"):
        devices.choose_device("cuda:0")
    machine(cuda=2, processes=3)
    with pytest.raises(CaptioningError, match="--nproc-per-node 2"):
        devices.choose_device()
    assert devices.choose_device("cpu").type == "cpu"


def test_torchrun_on_a_mac_uses_the_cpu(machine, caplog):
    machine(mps=True)
    assert devices.choose_device().type == "mps"
    machine(mps=True, processes=2)
    assert devices.choose_device().type == "cpu" and "cannot exchange" in caplog.text


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp32"), ((8, 0), "bf16")])
def test_auto_never_emulates_bf16(monkeypatch, capability, precision):
    monkeypatch.setattr(devices, "has_bf16", devices.has_bf16.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    found = [devices.choose_precision("auto", torch.device(d)) for d in ("cuda", "cpu", "mps")]
    assert found == [precision, "fp32", "fp32"]


def test_a_run_keeps_its_precision_and_resumes_bit_for_bit(tiny, tmp_path, monkeypatch):
    def train(name, native):
        monkeypatch.setattr(devices, "has_bf16", lambda device: native)
        settings = tiny | {"precision": "auto", "checkpoint_seconds": 0, "train_images": 16}
        captioning.train(captioning.Config("hard", **settings, out=tmp_path / name))

    def crashing(settings, step, steps, rate=loop.learning_rate):
        if step == 6:
            raise Crash
        return rate(settings, step, steps)

    train("unbroken", native=True)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(loop, "learning_rate", crashing)
        train("broken", native=True)
    train("broken", native=False)
    assert Run(tmp_path / "broken").settings().precision == "bf16"
    assert_same(tmp_path / "broken", tmp_path / "unbroken")
    assert captioning.load(tmp_path / "broken").encoder.precision == "fp32"


def test_fp32_turns_tf32_off_in_cudnns_lstms_too():
    rnn = torch.backends.cudnn.rnn
    with devices.autocast(torch.device("cpu"), "fp32"):
        assert rnn.fp32_precision == "ieee"
    assert rnn.fp32_precision != "ieee"

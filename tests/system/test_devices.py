"""Choosing a device and a precision. The GPUs here are stand-ins."""

import shutil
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


def test_auto_passes_over_a_gpu_that_cannot_run(machine, caplog):
    machine(cuda=1, fault="CUDA error: no kernel image is available.\nMore lines")
    assert devices.choose_device().type == "cpu"
    (message,) = caplog.messages
    assert "cuda:0 cannot be used: CUDA error: no kernel image is available. To use" in message
    with pytest.raises(CaptioningError, match=r"no kernel image.*--device cpu"):
        devices.choose_device("cuda")


def test_a_gpu_beside_a_torch_without_cuda_is_pointed_out(machine, monkeypatch, caplog):
    machine()
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert devices.choose_device().type == "cpu" and not caplog.messages
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert devices.choose_device().type == "cpu" and "pytorch.org" in caplog.text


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

"""The real commands on a stand-in for a GPU. tests/fake_cuda.py says what that can show."""

import pytest
import torch
from torch import nn

import captioning
from captioning.model.votes import Words
from captioning.system import devices, transfers
from captioning.training import final_evaluation, loop
from tests.fake_cuda import CUDA, counts_per_step, fake_cuda
from tests.support import picture, rows
from tools import check_gpu


def patches():
    """An encoder that costs nothing. On a GPU, batches are filled up to 64 images."""
    return nn.Conv2d(3, 8, 16, stride=16)


@pytest.fixture(scope="module", autouse=True)
def nothing_kept():
    """The stand-in's answer on bf16 must not be cached, or a real GPU would later be given it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "has_bf16", devices.has_bf16.__wrapped__)
        patch.setattr(final_evaluation, "OVERLAYS", 1)
        yield


@pytest.fixture(scope="module")
def small(toy, tmp_path_factory):
    """Two steps, and short captions: the stand-in makes every operation slow."""
    return {
        "data": str(toy),
        "encoder": f"{__name__}:patches",
        "image_size": 32,
        "hidden_size": 8,
        "train_images": 8,
        "batch_size": 4,
        "epochs": 1,
        "max_words": 3,
        "cache": str(tmp_path_factory.mktemp("cache")),
        "wandb": "off",
    }


@pytest.fixture(scope="module")
def hard_run(small, tmp_path_factory):
    out = tmp_path_factory.mktemp("gpu") / "hard"
    with fake_cuda():
        captioning.train(captioning.Config("hard", **small, out=out))
    return out


@pytest.fixture
def photo(tmp_path):
    picture(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize(
    "arguments",
    [
        "soft --precision fp32",
        "hard --decoder xu --sentinel --window local-p --intra --reward cider --reward-epochs 1",
    ],
)
def test_train(cli, small, tmp_path, arguments):
    with fake_cuda():
        outcome = cli("train", *arguments.split(), **small, out=tmp_path / "run")
    assert outcome.code == 0, outcome.err
    assert f"on cuda:0 in {'fp32' if 'fp32' in arguments else 'bf16'}" in outcome.err
    assert "test_cider" in rows(tmp_path / "run")[-1]


def test_resume_ends_as_an_unbroken_run_does(cli, small, hard_run, tmp_path, monkeypatch):
    """With no memory free, the features also come from the CPU batch by batch."""

    def interrupted(settings, step, steps, rate=loop.learning_rate):
        if step == 1:
            raise KeyboardInterrupt
        return rate(settings, step, steps)

    with fake_cuda(free_bytes=0):
        with monkeypatch.context() as patch:
            patch.setattr(loop, "learning_rate", interrupted)
            cli("train", "hard", **small, checkpoint_seconds=0, out=tmp_path / "run")
        outcome = cli("resume", tmp_path / "run", "--trust")
    assert "at step 1 of 2" in outcome.err and "on cuda:0" in outcome.err
    assert rows(tmp_path / "run") == rows(hard_run)


@pytest.mark.parametrize("arguments", ["", "--prefix a --region 0,0,0.5,1"])
def test_caption_is_as_on_the_cpu(cli, hard_run, photo, arguments):
    command = "caption", hard_run, photo, *arguments.split(), "--json", "--details", "--trust"
    expected = cli(*command, device="cpu", precision="fp32").json
    with fake_cuda():
        found = cli(*command, device="cuda", precision="fp32").json
    assert found["caption"] == expected["caption"]
    assert found["word_log_probs"] == pytest.approx(expected["word_log_probs"], abs=1e-3)


def test_evaluate_gives_the_runs_own_score(cli, hard_run):
    with fake_cuda():
        scores = cli("evaluate", hard_run, "--json", "--trust", device="cuda").json
    assert scores["rouge_l"] == pytest.approx(rows(hard_run)[-1]["test_rouge_l"])


def test_nothing_of_the_stand_in_outlives_it(hard_run, monkeypatch):
    """The tests share encoders, and `has_bf16` is cached. Either could leak into a later test."""
    with fake_cuda():
        on_stand_in = captioning.load(hard_run, device="cuda", precision="fp32", trust=True)
        assert devices.has_bf16(CUDA)
    on_cpu = captioning.load(hard_run, device="cpu", precision="fp32", trust=True)
    assert all(weights.is_cuda for weights in on_stand_in.encoder.parameters())
    assert {weights.device.type for weights in on_cpu.encoder.parameters()} == {"cpu"}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert not devices.has_bf16(CUDA)


def test_the_stand_in_finds_a_missing_move_to_the_gpu(small, tmp_path, monkeypatch):
    def left_on_the_cpu(self, tokens, device, build=Words.__init__):
        build(self, tokens, torch.device("cpu"))

    monkeypatch.setattr(Words, "__init__", left_on_the_cpu)
    with fake_cuda(), pytest.raises(RuntimeError, match="on the same device"):
        captioning.train(captioning.Config("soft", **small, out=tmp_path / "run"))


def test_the_stand_in_finds_a_missing_move_to_the_cpu(hard_run, photo, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    with fake_cuda(), pytest.raises(TypeError, match="to numpy"):
        captioning.load(hard_run, trust=True).caption(photo)


@pytest.mark.parametrize(
    "own",
    [{}, {"attention": "hard"}, {"attention": "hard", "decoder": "xu", "entropy_weight": 0.1}],
    ids=str,
)
def test_a_step_waits_for_the_gpu_once(small, tmp_path, own):
    line = small | own | {"train_images": 12, "anneal": 0, "out": tmp_path}
    assert counts_per_step(captioning.Config(**line))[1] == 1


def test_the_stand_in_counts_a_copy_from_unpinned_memory_as_a_wait(small, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "pinned", lambda x, device: x.clone())
    assert counts_per_step(captioning.Config(**small | {"train_images": 12}, out=tmp_path))[1] > 3


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
def test_check_gpu_tells_a_sound_gpu_from_a_faulty_one(small, monkeypatch, capsys, faulty):
    def forward(self, x, sound=nn.Linear.forward):
        return sound(self, x) * (3 if faulty and x.is_cuda else 1)

    monkeypatch.setattr(nn.Linear, "forward", forward)
    with fake_cuda():
        passed = check_gpu.check_all(captioning.Config(**small, lr=0.02), "cuda")
    assert passed != faulty and ("FAILED" in capsys.readouterr().out) == faulty

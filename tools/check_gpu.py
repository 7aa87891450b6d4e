"""`make check-gpu`: checks that training, resuming and captioning on a GPU agree with the CPU.

It trains soft and hard attention briefly on both devices, prints one line for each check and the
times, and exits with 1 if a check fails.
"""

import json
import logging
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

import captioning
from captioning.cli import guarded


@dataclass(frozen=True)
class Flags:
    """Check the package on this machine's GPU. It takes a few minutes."""

    device: str = "cuda"
    """The GPU to check: cuda, cuda:<n> or mps."""
    data: str = "scenes"
    """The data to train on, as for `captioning train`."""
    train_images: int = 640
    """Train on this many images."""


def column(run: Path, key: str) -> list[float]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


def captions(run: Path, device: str, out: Path) -> list[str]:
    """The run's captions of its validation images, in fp32 on `device`."""
    captioning.evaluate(run, "val", device=device, out=out, trust=True, meteor=False)
    return [x["caption"] for x in json.loads((out / "val-predictions.json").read_text())]


def check(config: captioning.Config, gpu: str, folder: Path) -> list[tuple[bool, str]]:
    """Runs the checks for one kind of attention. Returns each one's result, and what it found."""
    # The devices draw different random numbers, so dropout is off. Sampled cells still differ.
    plain = config.replace(precision="fp32", dropout=0, cell_dropout=0, epochs=2, wandb="off")
    on_gpu, on_cpu, default = folder / "gpu", folder / "cpu", folder / "default"
    summaries = {
        f"{gpu} in fp32": captioning.train(plain.replace(device=gpu, out=on_gpu)),
        f"{gpu} by default": captioning.train(
            plain.replace(device=gpu, out=default, precision=None)
        ),
        "cpu in fp32": captioning.train(plain.replace(device="cpu", out=on_cpu)),
    }
    times = ", ".join(f"{x['seconds']:.1f} s on {name}" for name, x in summaries.items())
    print(f"{config.attention}: the training steps took {times}")

    results, truth = [], column(on_cpu, "loss")
    for run, name, allowed in ((on_gpu, "fp32", 0.02), (default, "the default precision", 0.05)):
        # Rounding differences grow as training goes on, so only the first rows can agree closely.
        pairs = zip(column(run, "loss")[:2], truth, strict=False)
        gap = max(abs(ours / theirs - 1) for ours, theirs in pairs)
        results.append((gap < allowed, f"the first losses in {name} are {gap:.2%} from the CPU's"))

    both = captions(on_gpu, gpu, folder / "by-gpu"), captions(on_gpu, "cpu", folder / "by-cpu")
    same = sum(ours == theirs for ours, theirs in zip(*both, strict=True)) / len(both[0])
    results.append((same >= 0.95, f"one model gives the same caption on both for {same:.0%}"))

    before = column(default, "loss")
    captioning.resume(default, epochs=4, trust=True)
    after = column(default, "loss")
    went_on = after[: len(before)] == before and after[-1] < before[-1]
    results.append((went_on, f"resumed, the loss went from {before[-1]:.3f} to {after[-1]:.3f}"))
    return results


def check_all(config: captioning.Config, gpu: str) -> bool:
    """Prints every check's line, and returns whether all passed."""
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("soft", "hard"):
            for fine, finding in check(config.replace(attention=kind), gpu, Path(folder, kind)):
                print(f"  {'ok    ' if fine else 'FAILED'} {finding}", flush=True)
                passed &= fine
    return passed


def main() -> int:
    flags = tyro.cli(Flags)
    logging.getLogger("captioning").setLevel("WARNING")
    print(f"show-attend-tell {captioning.__version__}, torch {torch.__version__}")
    if flags.device.startswith("cuda") and torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name(flags.device)}, CUDA {torch.version.cuda}")
    config = captioning.Config(data=flags.data, train_images=flags.train_images, val_images=100)
    passed = check_all(config.replace(test_images=50), flags.device)
    print("All checks passed." if passed else "A check failed. Please report all that is above.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(guarded(main))

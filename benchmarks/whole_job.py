"""The benchmark's other waits: encoding, and the time from a command to its first caption."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torchvision
from PIL import Image

from benchmarks import workload
from benchmarks.timing import Work, interleaved, seconds, speed_up
from captioning.data.vocabulary import Vocabulary
from captioning.encoders.encoder import build_encoder
from captioning.inference.captioner import Captioner
from captioning.system.devices import Precision


def encoding_and_start(rounds: int, device: torch.device, precision: Precision) -> dict[str, float]:
    """With untrained weights, which cost the same."""
    with tempfile.TemporaryDirectory() as name:
        weights, model, photo = (Path(name, x) for x in ("w.safetensors", "model", "photo.jpg"))
        safetensors.torch.save_file(torchvision.models.resnet50().state_dict(), weights)
        settings = workload.settings(
            encoder="resnet50", encoder_weights=weights, image_size=224, precision=precision
        )
        fp32, ours = (build_encoder(settings, device, x) for x in ("fp32", precision))
        count = 4 * ours.batch_size
        pixels = np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8)
        sides: dict[str, Work] = {
            "fp32": lambda _: fp32.encode(pixels),
            "ours": lambda _: ours.encode(pixels),
        }
        took = interleaved(sides, rounds, device)
        print("Encoding by ResNet-50, 224 pixels a side")
        ratio = speed_up(took, count)["ours"]

        words = Vocabulary(f"w{number}" for number in range(workload.WORDS))
        Captioner(settings, words, ours).save(model)
        Image.fromarray(pixels[0]).resize((1600, 1200)).save(photo)
        command = [sys.executable, "-m", "captioning", "caption", model, photo]
        command += ["--device", str(device)]
        start = partial(subprocess.run, command, check=True, capture_output=True)
        wait = statistics.median(seconds(start, device) for _ in range(min(rounds, 3)))
    print(f"From `captioning caption` to the first caption: {wait:.1f} s")
    return {"encode": ratio, "first_caption_seconds": wait}

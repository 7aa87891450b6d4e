"""Small builders that many tests share."""

import io
import json
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from captioning.config.options import Config
from captioning.data.vocabulary import END, PAD
from captioning.encoders.backbone import root
from captioning.encoders.encoder import Grid
from captioning.model import build_decoder
from captioning.model.generate import beam_search
from captioning.model.teacher_forcing import pad
from captioning.training.batches import Batch
from captioning.training.planning import resolve

DECODERS = ["votes", "xu"]
EXAMPLES = [
    "examples.decoders.coverage_decoder:Coverage",
    "examples.decoders.multi_head_decoder:MultiHead",
    "examples.decoders.transformer_decoder:Transformer",
]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def flags(settings):
    """In the form that a W&B sweep writes."""
    return [f"--{name}={value}" for name, value in settings.items()]


def launch(*arguments, **options):
    command = [sys.executable, "-m", "captioning", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(command, text=True, **pipes, **options)


def small_model(attention="soft", words=9, side=2, **settings):
    """Settings, and its decoder in double precision with no dropout."""
    width = settings.get("hidden_size", 8)
    plain = {"hidden_size": width, "embedding_size": width, "attention_size": width // 2}
    plain |= {"dropout": 0.0, "cell_dropout": 0.0, "anneal": 0.0, "precision": "fp32"}
    config = resolve(Config(attention, **(plain | settings)))
    return config, build_decoder(config, words, Grid(side, side, 6, root)).double()


def small_batch(side=2):
    """Three images with unequal numbers of captions, in no order of length."""
    captions = [
        [[4, 5, END], [6, 7, 8, 4, END]],
        [[5, END]],
        [[8, 8, 6, END], [7, END], [4, 6, 5, END]],
    ]
    return torch.rand(3, side * side, 6, dtype=torch.float64) ** 4, pad(captions)


def batch_of(features, tokens):
    return Batch(features, tokens, int((tokens != PAD).sum()))


def teacher_force(decoder, features, tokens, readout, samples=1):
    return decoder(features, tokens, readout, samples)


def search(*arguments, **options):
    return beam_search(*arguments, **options).trace


def gradient(loss, module):
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def picture(path, seed=0, size=(48, 32)):
    """Write a smooth picture that differs with the seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return image


def rows(run):
    """metrics.jsonl, without the timings."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k != "seconds"} for line in lines]


def snapshot(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def write_parquet(path, count, first=0, listed=False, padding=0):
    """As Hugging Face writes a data set. Picture n has the captions thing n and object n."""
    import pyarrow.parquet

    def row(n):
        texts = {"caption_0": f"thing {n}", "caption_1": f"object {n}"}
        image = {"bytes": jpeg(n) + bytes(padding), "path": f"{n - first}.jpg"}
        return {"image": image} | ({"caption": list(texts.values())} if listed else texts)

    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_pylist([row(n) for n in range(first, first + count)])
    pyarrow.parquet.write_table(table, path)


def altered(run, copy, train_images=None, **settings):
    """A copy of a finished run, which claims other settings."""
    shutil.copytree(run, copy)
    config, summary = (json.loads((copy / f"{x}.json").read_text()) for x in ("config", "summary"))
    config["config"] |= settings
    summary["train_images"] = train_images or summary["train_images"]
    (copy / "config.json").write_text(json.dumps(config))
    (copy / "summary.json").write_text(json.dumps(summary))
    return copy

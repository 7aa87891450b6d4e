"""The steps of `tools.demo` that reach inside the package, to save time and to save space."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch._inductor.config

import captioning
from captioning import CaptioningError, Config
from captioning.data.sources import load_dataset
from captioning.runs.folder import Run
from captioning.system import process
from captioning.training import planning, preparation


def tune_like_the_command() -> None:
    """Makes this process keep its memory between steps, as the `captioning` command does."""
    process.tune()


def encode_compiled(config: Config) -> None:
    """Fills the run's feature cache with a compiled encoder, which is about 1.5 times as fast.

    On a CPU, encoding is half of demo-best's cost. The compiled encoder rounds a little
    differently, so its features go into a cache of their own. The test scores use the ordinary one.
    """
    if Run(Path(config.out)).config_file.exists():  # the run has begun, so this was done
        return
    with preparation.reading(planning.resolve(config)) as dataset:
        settings = preparation.choose_settings(config, dataset, None)
        setup = preparation.Setup(settings, dataset, preparation.screen(dataset, settings))
        backbone = setup.model.encoder.backbone
        for layer in backbone.modules():
            if hasattr(layer, "fused_attn"):  # in bf16 on a CPU, the fused kernel is the slower
                layer.fused_attn = False  # type: ignore[assignment]
        with torch._inductor.config.patch(freezing=True):  # lays the weights out once
            backbone.compile()
            setup.encode()


def pack(model: captioning.Captioner, trained_in: Path, file: Path, limit: int) -> None:
    """Writes `model` to `file`, as small as it can be. `trained_in` is the run on all its data.

    The decoder's weights are in half precision. The training photographs are remembered by their
    perceptual hashes, which take a third of the space of their sketches.
    """
    settings = Run(trained_in).settings()
    photos = preparation.screen(load_dataset(settings), settings)
    model.fingerprints = {photo.fingerprint for photo in photos if photo.example.split == "train"}
    model.sketches = set()
    model.decoder.half()
    with tempfile.TemporaryDirectory() as folder:
        saved, exported = Path(folder, file.name), Path(folder, "exported")
        model.save(saved)
        # Exporting removes the last reference to this machine's paths.
        export = [sys.executable, "-m", "captioning", "export", str(saved), str(exported)]
        subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
        size = (exported / "model.safetensors").stat().st_size
        if size > limit:
            raise CaptioningError(
                f"{file} would have {size:,} bytes, over {limit:,}. Lower max_vocabulary."
            )
        shutil.copyfile(exported / "model.safetensors", file)

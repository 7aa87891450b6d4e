"""Run by test_released_formats.py under the code of a release, to write what it would write."""

import json
import signal
import sys
from pathlib import Path

import numpy as np

import captioning
from captioning.training import loop, pipeline

if __name__ == "__main__":
    folder, photo, runs = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    assert Path(captioning.__file__).is_relative_to(folder)
    sys.modules[getattr(pipeline, "finish", pipeline.train).__module__].OVERLAYS = 0
    rate = loop.learning_rate

    def interrupting(config, step, steps):
        if step == 11:
            signal.raise_signal(signal.SIGINT)
        return rate(config, step, steps)

    for name, settings in runs.items():
        captioning.train(captioning.Config(**settings, out=str(folder / name)))
        result = captioning.load(folder / name).caption(photo, readout="expected")
        np.savez(folder / name, text=result.text, log_prob=result.log_prob, maps=result.attention)

    loop.learning_rate = interrupting
    for name in ("soft", "paper"):
        try:
            captioning.train(captioning.Config(**runs[name], out=str(folder / f"{name}-stopped")))
        except KeyboardInterrupt:
            continue

"""Do a word's integrated gradients add up to its gain in log-probability over a grey picture?

Each demo model captions each bundled photograph. The gain is measured by teacher-forcing that
caption on the photograph and on the grey picture. A hard model reads the same cells in both.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import captioning
from captioning.cli import guarded
from captioning.extend import Expected, Readout
from captioning.model.attention.readouts import GivenMaps
from captioning.runs.models import DEMO_FOLDER, SMALL_DEMOS
from captioning.system import files
from captioning.system.console import log
from experiments.published import result_file

WORDS = 4  # of each caption, in the committed result


@torch.no_grad()
def measure(model: captioning.Captioner, photo: Path, count: int | None) -> dict[str, Any]:
    caption, image = model.caption(photo), model.image_tensor(photo)
    readout: Readout = Expected()
    if model.settings.attention == "hard":
        readout = GivenMaps(torch.from_numpy(caption.attention).flatten(1)[None], readout)
    features = model.encoder(torch.cat([image, torch.full_like(image, 128 / 255)]))
    tokens = model.token_tensor(caption.text).expand(2, -1, -1)
    on_photo, on_grey = model.decoder(features, tokens, readout).log_prob[:, 0, :-1].numpy()
    words = sorted(np.random.default_rng(0).permutation(len(caption.words))[:count].tolist())
    probe = model.probe(model.request(caption.text, None, None, whole=True))
    sums = probe.attribute(image, words, "integrated-gradients").sum((1, 2))
    gains = (on_photo - on_grey)[words]
    return {
        "model": model.name,
        "photo": photo.name,
        "caption": caption.text,
        "words": [caption.words[n] for n in words],
        "gains": gains.tolist(),
        "sums": sums.tolist(),
        "worst_error": float(abs(sums / gains - 1).max()),
    }


def main(words: int | None = WORDS, out: Path | None = None) -> None:
    """Checks that the integrated gradients of the demo models add up.

    Args:
        words: Measure this many words of each caption, drawn at random. None measures all.
        out: The JSON file to write. By default it is the committed result, or with another
            --words, runs/integrated_gradients.json.
    """
    out = result_file("integrated_gradients.json", out, words == WORDS)
    models, rows = [captioning.load(name) for name in SMALL_DEMOS], []
    for photo in sorted(DEMO_FOLDER.glob("photos/*.jpg")):
        for model in models:
            rows.append(measure(model, photo, words))
            print(json.dumps(rows[-1]), flush=True)
    files.write_json(out, rows)
    log.info("Saved to %s.", out)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))

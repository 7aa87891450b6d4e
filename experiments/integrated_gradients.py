"""Whether a word's integrated gradients add up to what it gains over a grey picture.

Each demo model captions each bundled photograph. The gain is found by teacher forcing on the two
pictures, with a hard model's cells held.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import captioning
from captioning.model.attention.readouts import Expected, GivenMaps, Readout
from captioning.runs.models import DEMO_FOLDER, DEMOS
from captioning.system import files

RESULTS = Path(__file__).with_name("results") / "integrated_gradients.json"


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


def main(words: int | None = None, out: Path = RESULTS) -> None:
    """Measure so many `words` of each caption, drawn at random, or else all."""
    models, rows = [captioning.load(name) for name in DEMOS], []
    for photo in sorted(DEMO_FOLDER.glob("photos/*.jpg")):
        for model in models:
            rows.append(measure(model, photo, words))
            print(json.dumps(rows[-1]), flush=True)
    files.write_json(out, rows)


if __name__ == "__main__":
    tyro.cli(main)

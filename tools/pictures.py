"""Draws the pictures in the docs: `python -m tools.pictures opening` or `family`."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from PIL import Image, ImageOps

import captioning
from captioning.data import scenes

ROOT = Path(__file__).parents[1]
SCORES = ("additive", "dot", "scaled-dot", "general", "cosine", "location")
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"score": name} for name in SCORES},
    **{name: {"window": name} for name in ("local-m", "local-p")},
    "intra": {"intra": True},
}


def save(name: str, picture: Image.Image, width: int) -> None:
    picture.thumbnail((width, 10_000))
    picture.save(ROOT / "docs" / "images" / name)


def opening() -> None:
    """Draw the README's picture, with the demo models."""
    photo = ROOT / "captioning" / "demo" / "photos" / "photographer.jpg"
    words = ["man", "taking", "holding", "picture", "camera", "tripod"]
    with tempfile.TemporaryDirectory() as folder:
        figure = Path(folder, "figure.png")
        command = [sys.executable, "-m", "captioning", "figure", "demo-soft", "demo-hard"]
        flags = ["--photo", str(photo), "--out", str(figure), "--columns", "5", "--words", *words]
        subprocess.run([*command, *flags], check=True)
        save("soft-and-hard.jpg", Image.open(figure).convert("RGB"), 1200)


def family() -> None:
    """Draw every score and window on one scene. This trains two models for each, in runs/."""
    generator = random.Random(1701)  # scene 1701 is in the test split of the built-in data set
    scene = scenes.draw_scene(scenes.compose(generator), grey=generator.randint(115, 135))
    for name, settings in VARIANTS.items():
        rows = []
        for kind in ("soft", "hard"):
            run = captioning.train(captioning.Config(kind, epochs=4, wandb="off", **settings))
            rows.append(captioning.load(run["run"]).caption(scene).overlay(16, style="spotlight"))
        save(f"{name}.jpg", one_above_another(rows), 900)


def one_above_another(rows: list[Image.Image]) -> Image.Image:
    width = max(row.width for row in rows)
    padded = [ImageOps.expand(row, (0, 0, width - row.width, 0), "white") for row in rows]
    return Image.fromarray(np.vstack([np.asarray(row) for row in padded]))


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"opening": opening, "family": family})
    except captioning.CaptioningError as error:
        sys.exit(f"Error: {error}")

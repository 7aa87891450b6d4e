"""Draws the pictures in the docs: `python -m tools.pictures opening` or `family`."""

import io
import sys
from pathlib import Path
from typing import Any

import tyro
from PIL import Image

import captioning
from captioning.cli import guarded
from captioning.data import scenes
from captioning.model.attention.scores import SCORES
from captioning.model.attention.windows import WINDOWS
from captioning.runs.models import DEMO_FOLDER, DEMOS
from captioning.system import files
from captioning.viz import figures, overlays

DOCS = Path(__file__).parents[1] / "docs" / "images"
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"score": name} for name in SCORES},
    **{name: {"window": name} for name in WINDOWS if name != "global"},
    "intra": {"intra": True},
}


def save(name: str, picture: Image.Image, width: int) -> None:
    picture.thumbnail((width, 10_000))
    overlays.save_picture(DOCS / name, picture)


def opening() -> None:
    """The README's picture, by the demo models."""
    photo, words = (
        DEMO_FOLDER / "photos" / "photographer.jpg",
        ("man", "taking", "holding", "picture", "camera", "tripod"),
    )
    captions = {name: captioning.load(name).caption(photo) for name in DEMOS}
    rows = [(f"{name}: {caption.text}", caption.drawing()) for name, caption in captions.items()]
    drawn = Image.open(io.BytesIO(figures.render_figure(rows, "png", 5, words)))
    save("soft-and-hard.jpg", drawn.convert("RGB"), 1200)


def family() -> None:
    """Each score and window on one scene. It trains a soft and a hard model of each, in runs/."""
    scene = scenes.ensure(files.cache_folder()) / "scenes" / "1701.png"  # a test image
    for name, settings in VARIANTS.items():
        rows = []
        for kind in ("soft", "hard"):
            run = captioning.train(captioning.Config(kind, epochs=4, wandb="off", **settings))
            rows.append(captioning.load(run["run"]).caption(scene).overlay(16, style="spotlight"))
        save(f"{name}.jpg", overlays.grid(rows, 1), 900)


if __name__ == "__main__":
    commands = {"opening": opening, "family": family}
    sys.exit(guarded(lambda: tyro.extras.subcommand_cli_from_dict(commands)))

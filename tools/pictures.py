"""Draws the pictures in the docs."""

import io
import sys
from pathlib import Path

import tyro
from PIL import Image

import captioning
from captioning.cli import guarded
from captioning.data import scenes
from captioning.runs.models import DEMO_FOLDER, DEMOS
from captioning.system import files
from captioning.viz import figures, overlays
from experiments.family import EPOCHS, VARIANTS

DOCS = Path(__file__).parents[1] / "docs" / "images"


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


def family(runs: Path = Path("runs")) -> None:
    """Each score and window on one scene, from the runs of `experiments.family`."""
    scene = scenes.ensure(files.cache_folder()) / "scenes" / "1701.png"  # a test image
    for name, suffix in {"additive": "", **{name: f"-{name}" for name in VARIANTS}}.items():
        models = (
            captioning.load(runs / f"scenes-{kind}{suffix}-epochs{EPOCHS}")
            for kind in ("soft", "hard")
        )
        save(
            f"{name}.jpg",
            overlays.grid(
                [model.caption(scene).overlay(16, style="spotlight") for model in models], 1
            ),
            900,
        )


if __name__ == "__main__":
    commands = {"opening": opening, "family": family}
    sys.exit(guarded(lambda: tyro.extras.subcommand_cli_from_dict(commands)))

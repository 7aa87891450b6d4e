"""Draws the pictures in the docs, from the runs of `experiments.family` and of two COCO models."""

import sys
from dataclasses import dataclass
from pathlib import Path

import skimage.data
import tyro
from PIL import Image

import captioning
from captioning import files
from captioning.cli import guarded
from captioning.data import scenes
from captioning.viz import overlays
from experiments.family import EPOCHS, VARIANTS

DOCS = Path(__file__).parents[1] / "docs" / "images"


@dataclass(frozen=True)
class Flags:
    runs: Path = Path("runs")
    """The folder of the runs."""
    data: str = "coco-sample"
    """The name of the photographs' data, as in the run folders' names."""
    photo: str = "chelsea"
    """One of scikit-image's free photographs: astronaut, chelsea or coffee."""


def save(name: str, picture: Image.Image, width: int) -> None:
    picture.thumbnail((width, 10_000))
    overlays.save(DOCS / name, picture)


def main() -> None:
    flags = tyro.cli(Flags)
    photo = Image.fromarray(getattr(skimage.data, flags.photo)())
    figures = []
    for kind in ("soft", "hard"):
        caption = captioning.load(flags.runs / f"{flags.data}-{kind}").caption(photo)
        figures.append(overlays.labelled(caption.overlay(4), f"{kind}: {caption.text}"))
    save("soft-and-hard.jpg", overlays.grid(figures, 2), 1400)

    scene = scenes.ensure(files.cache_folder()) / "scenes" / "1701.png"  # a test image
    for name, suffix in {"additive": "", **{name: f"-{name}" for name in VARIANTS}}.items():
        models = (
            captioning.load(flags.runs / f"scenes-{kind}{suffix}-epochs{EPOCHS}")
            for kind in ("soft", "hard")
        )
        save(
            f"{name}.jpg",
            overlays.grid([model.caption(scene).overlay(16) for model in models], 1),
            900,
        )


if __name__ == "__main__":
    sys.exit(guarded(main))

"""Measures duplicate detection on look-alikes: its mistakes, its CPU time and its peak memory.

    python -m benchmarks.duplicates --kind invoice --images 500 5000

Of the images, one in twenty is a re-saved or resized copy, and all the others are different.
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import tyro
from PIL import Image

from benchmarks import look_alikes
from captioning.config.settings import Source
from captioning.data.dataset import Example
from captioning.data.screening import duplicate_groups, readable_photos


def draw(folder: Path, kind: str, images: int) -> None:
    """Writes N.jpg for each different picture, and N-copy.jpg for the first few."""
    copies = images // 20
    for number in range(images - copies):
        getattr(look_alikes, kind)(number).save(folder / f"{number}.jpg", quality=90)
    for number in range(copies):
        with Image.open(folder / f"{number}.jpg") as picture:
            size = [round((1, 0.7, 0.5)[number % 3] * side) for side in picture.size]
            picture.resize(size).save(folder / f"{number}-copy.jpg", quality=70)


def measure(folder: Path) -> None:
    """Screens the folder with an empty cache and then again, and prints one line."""
    examples = [Example(path.stem, path.name, path=path) for path in folder.glob("*.jpg")]
    source, seconds = Source(cache=str(folder / "cache")), []
    for _ in range(2):
        start = time.process_time()
        photos = readable_photos(examples, source)
        groups = duplicate_groups(photos, source)
        seconds.append(time.process_time() - start)
    pictures = [photo.path.stem.removesuffix("-copy") for photo in photos]
    pairs = set(zip(pictures, groups, strict=True))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000  # Linux counts in kB
    print(
        f"{len(photos):,} images: {len(pairs) - len(set(groups))} wrongly merged, "
        f"{len(pairs) - len(set(pictures))} copies missed; {seconds[0]:.1f} CPU seconds cold, "
        f"{seconds[1]:.2f} warm; {megabytes:.0f} MB at the peak"
    )


def main(kind: str = "invoice", images: tuple[int, ...] = (500, 5000)) -> None:
    """Measures each size in a new process, so that each has its own peak of memory.

    Args:
        kind: invoice, shirt, camera_frame or chest_film.
        images: The sizes of data set to measure.
    """
    for count in images:
        with tempfile.TemporaryDirectory() as folder:
            draw(Path(folder), kind, count)
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(Path(folder),)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    tyro.cli(main)

"""Seeded pictures that are not photographs, for checking the warning of an unfamiliar picture."""

import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from captioning.data import scenes

SIZE = (480, 360)
WORDS = "the of report error value table import return settings account total page open save"


def noise(rng: random.Random) -> Image.Image:
    """In colour or grey, with a grain of one to eight pixels."""
    grain, depth = rng.choice((1, 2, 4, 8)), rng.choice((1, 3))
    shape = (SIZE[1] // grain, SIZE[0] // grain, depth)
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, shape, np.uint8)
    return Image.fromarray(pixels.repeat(3 // depth, 2)).resize(SIZE, Image.Resampling.NEAREST)


def blank(rng: random.Random) -> Image.Image:
    colour = tuple(rng.randrange(256) for _ in range(3))
    return Image.new("RGB", SIZE, rng.choice((colour, colour, colour[:1] * 3, "black", "white")))


def text(rng: random.Random) -> Image.Image:
    """Like a screenshot: lines of words on a light or dark page, under a bar."""
    page, ink = rng.choice((("white", "black"), ("#1e1e1e", "#d4d4d4"), ("#fdf6e3", "#335")))
    picture, size = Image.new("RGB", SIZE, page), rng.randint(10, 28)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(size)
    pen.rectangle((0, 0, SIZE[0], rng.randint(0, 40)), rng.choice(("#36c", "#ddd", "#444")))
    for top in range(48, SIZE[1], int(1.4 * size)):
        pen.text((12, top), " ".join(rng.choices(WORDS.split(), k=rng.randint(0, 10))), ink, font)
    return picture


def scene(rng: random.Random) -> Image.Image:
    return scenes.draw_scene(scenes.compose(rng), rng.randint(115, 135))


KINDS: dict[str, Callable[[random.Random], Image.Image]] = {
    "noise": noise,
    "blank": blank,
    "text": text,
    "scenes": scene,
}

"""Draws one attention map on a photograph. page/shared.js does the same in a browser.

A box is left, top, right and bottom, as fractions of the photograph's width and height. The boxes
of neighbouring cells may overlap.
"""

from typing import Literal

import matplotlib
import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps

Style = Literal["heat", "spotlight"]

# Inferno gets steadily lighter, so it can be read with colour blindness and in greyscale print.
HEAT = matplotlib.colormaps["inferno"](np.arange(256), bytes=True)[:, :3]
OPACITY = 0.6  # of the heat map, or of the shade around a spotlight
SHADE = 0.25  # how much to dim the photograph around outlined cells
CELL_COLOUR, REGION_COLOUR = "#ffb000", "#29b6f6"
# The colour scale reaches at least this many times a uniform map's weight, so a flat map is dim.
BRIGHT = 4
SLIMMEST = 8  # a picture is drawn at most this many times as long as it is wide


def fit(photo: Image.Image, side: int) -> Image.Image:
    """Resizes the longer side to `side` pixels. A very thin picture is widened so cells show."""
    width, height = (max(side // SLIMMEST, round(n * side / max(photo.size))) for n in photo.size)
    return photo.resize((width, height))


def lowest_top(boxes: np.ndarray) -> float:
    """Returns the lowest weight that may be the top of the colour scale. See BRIGHT."""
    uniform = (boxes[..., 2:] - boxes[..., :2]).prod(-1).mean()
    return min(1, BRIGHT * float(uniform))


def levels(weights: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns each pixel's place on the colour scale, from 0 to 1, as (height, width).

    It is the total weight of the cells that cover the pixel, divided by the top of the scale.
    """
    softness = 0.4 / max(8, *weights.shape)

    def cover(starts: np.ndarray, stops: np.ndarray, pixels: int) -> np.ndarray:
        """Returns (cells, pixels): 1 in a cell and 0 outside. Only inner edges are blurred."""
        at = (np.arange(pixels) + 0.5) / pixels
        starts, stops = np.where(starts < 1e-6, -1, starts), np.where(stops > 1 - 1e-6, 2, stops)
        rise, fall = (np.tanh((at - edge[:, None]) / softness) for edge in (starts, stops))
        return (rise - fall) / 2

    left, top, right, bottom = boxes.reshape(-1, 4).T
    field = cover(top, bottom, size[1]).T * weights.ravel() @ cover(left, right, size[0])
    return (field / max(field.max(), lowest_top(boxes))).clip(0, 1)


def heat(photo: Image.Image, weights: np.ndarray, boxes: np.ndarray) -> Image.Image:
    """Draws the map in colour. The photograph is made grey, so all colour comes from the map."""
    colours = Image.fromarray(HEAT[(255 * levels(weights, boxes, photo.size)).astype(int)])
    return Image.blend(photo.convert("L").convert("RGB"), colours, OPACITY)


def spotlight(photo: Image.Image, weights: np.ndarray, boxes: np.ndarray) -> Image.Image:
    """Dims the photograph, except where the weight lies."""
    light = (255 * levels(weights, boxes, photo.size)).astype(np.uint8)
    return _lit(photo, Image.fromarray(light), OPACITY)


def cells(
    photo: Image.Image, boxes: np.ndarray, colour: str = CELL_COLOUR, shade: float = SHADE
) -> Image.Image:
    """Outlines the area that `boxes` (n, 4) cover, and dims the rest."""
    inside = Image.new("L", photo.size)
    pen = ImageDraw.Draw(inside)
    for left, top, right, bottom in (boxes * (2 * photo.size)).round():
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), fill=255)
    core = ImageOps.crop(ImageOps.expand(inside, 2).filter(ImageFilter.MinFilter(5)), 2)
    picture = _lit(photo, inside, shade)
    picture.paste(colour, mask=ImageChops.subtract(inside, core))
    return picture


def colour_bar(width: int, height: int) -> Image.Image:
    """Draws the heat map's colour scale, as it looks over a middle grey."""
    bar = Image.fromarray(HEAT[None]).resize((width, height))
    return Image.blend(Image.new("RGB", bar.size, "grey"), bar, OPACITY)


def _lit(photo: Image.Image, light: Image.Image, shade: float) -> Image.Image:
    return Image.composite(photo, ImageEnhance.Brightness(photo).enhance(1 - shade), light)

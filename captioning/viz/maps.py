"""One map drawn on a photograph. page/shared.js does the same in a browser.

A box is left, top, right and bottom, as shares of the photograph. Cells' boxes may overlap.
"""

from typing import Literal

import matplotlib
import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps

Style = Literal["heat", "spotlight"]

# Inferno grows lighter all the way, so its order survives colour blindness and grey print.
HEAT = matplotlib.colormaps["inferno"](np.arange(256), bytes=True)[:, :3]
OPACITY = 0.6  # of the heat map, or of the shade around a spotlight
SHADE = 0.25  # around outlined cells: light, so that the photograph can still be seen
CELL_COLOUR, REGION_COLOUR = "#ffb000", "#29b6f6"
BRIGHT = 4  # the top of the scale is at least this many times a uniform map, so a flat one is dim
SLIMMEST = 8  # a picture is stretched to no more than this ratio of its sides


def fit(photo: Image.Image, side: int) -> Image.Image:
    """Resized to `side` pixels along its longer side. A sliver is widened so that cells show."""
    width, height = (max(side // SLIMMEST, round(n * side / max(photo.size))) for n in photo.size)
    return photo.resize((width, height))


def lowest_top(boxes: np.ndarray) -> float:
    """The weight at the top of the scale, for a map whose peak is below it."""
    uniform = (boxes[..., 2:] - boxes[..., :2]).prod(-1).mean()
    return min(1, BRIGHT * float(uniform))


def levels(weights: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(height, width), from 0 to 1: the weight of the cells over each pixel, against the peak."""
    softness = 0.4 / max(8, *weights.shape)

    def cover(starts: np.ndarray, stops: np.ndarray, pixels: int) -> np.ndarray:
        """(cells, pixels): 1 in a cell and 0 outside it, with soft edges but at the border."""
        at = (np.arange(pixels) + 0.5) / pixels
        starts, stops = np.where(starts < 1e-6, -1, starts), np.where(stops > 1 - 1e-6, 2, stops)
        rise, fall = (np.tanh((at - edge[:, None]) / softness) for edge in (starts, stops))
        return (rise - fall) / 2

    left, top, right, bottom = boxes.reshape(-1, 4).T
    field = cover(top, bottom, size[1]).T * weights.ravel() @ cover(left, right, size[0])
    return (field / max(field.max(), lowest_top(boxes))).clip(0, 1)


def heat(photo: Image.Image, weights: np.ndarray, boxes: np.ndarray) -> Image.Image:
    """The map in colour. The photograph is grey, so that all colour is the map's."""
    colours = Image.fromarray(HEAT[(255 * levels(weights, boxes, photo.size)).astype(int)])
    return Image.blend(photo.convert("L").convert("RGB"), colours, OPACITY)


def spotlight(photo: Image.Image, weights: np.ndarray, boxes: np.ndarray) -> Image.Image:
    """The photograph dimmed, except where the weight lies."""
    light = (255 * levels(weights, boxes, photo.size)).astype(np.uint8)
    return _lit(photo, Image.fromarray(light), OPACITY)


def cells(
    photo: Image.Image, boxes: np.ndarray, colour: str = CELL_COLOUR, shade: float = SHADE
) -> Image.Image:
    """The part that `boxes` (n, 4) cover, outlined, and the rest dimmed."""
    pen = ImageDraw.Draw(inside := Image.new("L", photo.size))
    for left, top, right, bottom in (boxes * (2 * photo.size)).round():
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), fill=255)
    core = ImageOps.crop(ImageOps.expand(inside, 2).filter(ImageFilter.MinFilter(5)), 2)
    picture = _lit(photo, inside, shade)
    picture.paste(colour, mask=ImageChops.subtract(inside, core))
    return picture


def colour_bar(width: int, height: int) -> Image.Image:
    """The heat map's colours as they look on a middle grey."""
    bar = Image.fromarray(HEAT[None]).resize((width, height))
    return Image.blend(Image.new("RGB", bar.size, "grey"), bar, OPACITY)


def _lit(photo: Image.Image, light: Image.Image, shade: float) -> Image.Image:
    return Image.composite(photo, ImageEnhance.Brightness(photo).enhance(1 - shade), light)

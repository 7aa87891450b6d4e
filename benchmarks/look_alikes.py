"""Different pictures that share one layout, as in a data set from a narrow domain."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont


def invoice(number: int) -> Image.Image:
    """One printed form. Only the invoice number, the customer and the total differ."""
    random, font = np.random.default_rng(number), ImageFont.load_default(14)
    pen = ImageDraw.Draw(page := Image.new("RGB", (420, 594), "white"))
    pen.rectangle((0, 0, 420, 70), "navy")
    pen.text((20, 18), "INVOICE", "white", ImageFont.load_default(30))
    for row in range(8):
        pen.rectangle((20, 180 + 36 * row, 400, 216 + 36 * row), outline="black")
        pen.text((30, 190 + 36 * row), f"Item {row + 1}, as ordered", "black", font)
    customer = "".join(random.choice(list("abcdefghiklmnoprstuw"), 9)).title()
    pen.text((20, 95), f"Number {number:05}", "black", font)
    pen.text((20, 125), f"Customer: {customer}", "black", font)
    pen.text((280, 500), f"Total {random.uniform(10, 999):.2f}", "black", font)
    return page


def shirt(number: int) -> Image.Image:
    """A product shot on white, with a small print."""
    random = np.random.default_rng(number)
    pen = ImageDraw.Draw(shot := Image.new("RGB", (256, 256), "white"))
    pen.polygon([(70, 30), (186, 30), (240, 90), (190, 105), (190, 235), (66, 235)], "grey")
    pen.polygon([(70, 30), (16, 90), (66, 105), (66, 235)], "grey")
    for _ in range(3):
        x, y = random.integers(105, 145, 2)
        pen.ellipse((x, y, x + 12, y + 12), tuple(random.integers(0, 256, 3)))
    return shot


def camera_frame(number: int) -> Image.Image:
    """A fixed camera's view with sensor noise, and two small things somewhere in it."""
    random = np.random.default_rng(number)
    coarse = np.random.default_rng(0).integers(60, 200, (12, 16, 3), np.uint8)
    pen = ImageDraw.Draw(view := Image.fromarray(coarse).resize((320, 240)))
    for colour in ("black", "white"):
        x, y = int(random.integers(0, 300)), int(random.integers(0, 220))
        pen.rectangle((x, y, x + 7, y + 15), colour)
    noisy = np.asarray(view) + random.normal(0, 2, (240, 320, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def chest_film(number: int) -> Image.Image:
    """Grey, blurred and of low contrast. The heart's width and two faint spots differ."""
    random = np.random.default_rng(number)
    pen = ImageDraw.Draw(film := Image.new("L", (256, 256), 20))
    pen.ellipse((15, 0, 241, 300), 170)
    for left in (40, 138):
        pen.ellipse((left, 40, left + 78, 210), 60)
    for top in range(55, 200, 22):
        pen.arc((35, top, 221, top + 50), 190, 350, 110, 5)
    pen.ellipse((110, 125, 160 + int(random.integers(25)), 205), 180)
    for left in (55, 150):
        x, y = left + int(random.integers(40)), int(random.integers(60, 115))
        pen.ellipse((x, y, x + 12, y + 12), 130)
    return film.filter(ImageFilter.GaussianBlur(2)).convert("RGB")


KINDS = [invoice, shirt, camera_frame, chest_film]

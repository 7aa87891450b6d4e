"""The report as one page that needs nothing from outside."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image, ImageOps

from captioning.viz.tables import NUMBER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE = Path(__file__).with_name("page")
PHOTO_SIDE = 420


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def photo_uri(photo: Image.Image, side: int = PHOTO_SIDE) -> str:
    small = ImageOps.contain(photo, (side, side))
    small.save(content := io.BytesIO(), "JPEG", quality=82)
    return data_uri(content.getvalue(), "jpeg")


def plot_uri(figure: "Figure") -> str:
    from captioning.viz import plots

    plots.write(figure, content := io.BytesIO(), format="png", dpi=220)
    return data_uri(content.getvalue(), "png")


def render(**content: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("captioning.viz", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.tests["number_text"] = NUMBER.fullmatch
    return pages.get_template("report.html").render(content)

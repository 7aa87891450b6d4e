"""Renders the report as a single HTML file, with its pictures, styles and scripts inside."""

import base64
import io
import re
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from captioning.system import outputs
from captioning.viz import maps
from captioning.viz.tables import NUMBER, with_minus

PAGE = Path(__file__).with_name("page")
LONG_WORD = re.compile(r"[^\s-]{20}")  # too wide for a column of a table, so it may be broken
# The constants that shared.js draws maps with.
LOOK = {
    "HEAT": maps.HEAT.tolist(),
    **{name: getattr(maps, name) for name in ("OPACITY", "SHADE", "BRIGHT")},
    **{name: getattr(maps, name) for name in ("CELL_COLOUR", "REGION_COLOUR")},
}


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def photo_uri(photo: Image.Image, side: int) -> str:
    """Returns the photograph, fitted to `side` pixels, as a data: address for an <img>."""
    content = io.BytesIO()
    maps.fit(photo, side).save(content, "WEBP", quality=80, method=0)
    return data_uri(content.getvalue(), "webp")


def render_report(**content: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("captioning.viz", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.tests["number_text"] = NUMBER.fullmatch
    pages.tests["long_worded"] = LONG_WORD.search
    pages.filters["with_minus"] = with_minus
    return pages.get_template("report.html").render(content, look=LOOK, mark=outputs.MARK)

"""Finds a font that can draw a given text, in any script."""

import functools
from collections.abc import Container
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

from captioning.system.console import log

BUNDLED = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path_for(text), size)


def path_for(text: str) -> str:
    """Returns matplotlib's DejaVu Sans if it covers `text`, or else an installed font that does."""
    if _covers(BUNDLED, text):
        return BUNDLED
    path = next((path for path in _installed() if _covers(path, text)), None)
    if path is None:
        _warn_once()
    return path or BUNDLED


def _covers(path: str, text: str) -> bool:
    return all(ord(letter) in _letters(path) for letter in text)


@functools.cache
def _letters(path: str) -> Container[int]:
    """Returns the code points that a font can draw, or none if we cannot use the font."""
    try:
        ImageFont.truetype(path, 17)  # fails for colour emoji fonts, which have one fixed size
        return set(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):
        return ()


@functools.cache
def _installed() -> list[str]:
    from matplotlib import font_manager  # its first import scans the disk

    return sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path))


@functools.cache
def _warn_once() -> None:
    log.warning(
        "No installed font has some of the captions' letters, so overlays show boxes for them. "
        "Install one, such as Noto Sans (fonts-noto-core and fonts-noto-cjk on Debian)."
    )

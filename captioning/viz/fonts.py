"""A font that has the letters of a word."""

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
    """matplotlib's DejaVu Sans, or else the first installed font that covers `text`."""
    if _covers(BUNDLED, text):
        return BUNDLED
    if not (path := next((path for path in _installed() if _covers(path, text)), None)):
        _warn_once()
    return path or BUNDLED


def _covers(path: str, text: str) -> bool:
    return all(ord(letter) in _letters(path) for letter in text)


@functools.cache
def _letters(path: str) -> Container[int]:
    try:
        ImageFont.truetype(path, 17)  # colour emoji fonts come in one size only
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

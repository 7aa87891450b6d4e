"""Finds and loads photographs. Training and captioning share this one loader."""

import contextlib
import functools
import io
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from captioning.system.errors import CaptioningError

MAX_PIXELS = 250_000_000  # some phones take pictures of 200 million
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".gif", ".bmp"),
    *(".webp", ".avif", ".tif", ".tiff", ".heic", ".heif"),
}
IMAGE_FOLDER = re.compile(
    r"(flicke?r\w*[-_])?(images?|imgs|photos|dataset)|(train|val|test)\d*", re.I
)
CHANNELS = ((), (3,), (4,))  # of an array: grey, RGB or RGBA

PictureSource = Path | bytes | Image.Image
Picture = PictureSource | str | IO[bytes] | np.ndarray


class _RaisedLimit:
    """Raises Pillow's limit on pixels while any thread is loading a photograph.

    The limit is below the size of a phone's photograph, and can only be set globally. It is put
    back when the last thread has finished.
    """

    def __init__(self) -> None:
        self._lock, self._loading = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._loading == 0:
                self._before = limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = limit and max(limit, MAX_PIXELS)
            self._loading += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._loading -= 1
            if self._loading == 0:
                Image.MAX_IMAGE_PIXELS = self._before


_raised_limit = _RaisedLimit()


@functools.cache
def _add_heic() -> None:
    """Lets Pillow open HEIC files, if pillow-heif is installed."""
    with contextlib.suppress(ImportError):  # an optional extra, since its wheels are GPL
        import pillow_heif

        pillow_heif.register_heif_opener()


class UnreadableImage(CaptioningError):
    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


def is_image_name(name: str) -> bool:
    return os.path.splitext(name.strip())[1].lower() in SUFFIXES


def find_images(folder: Path, depth: float = math.inf) -> Iterator[Path]:
    """Yields the image files in `folder`, and in its subfolders down to `depth` levels."""
    return find_files(folder, depth, is_image_name)


def find_files(
    folder: Path, depth: float = math.inf, wanted: Callable[[str], bool] = bool
) -> Iterator[Path]:
    """Yields the files below `folder` in a fixed order, without hidden files and __MACOSX."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link back to a folder above
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if len(Path(parent).parts) - len(folder.parts) >= depth:
            folders.clear()
        for name in sorted(names):
            if not name.startswith(".") and wanted(name):
                yield Path(parent, name)


def photos_at(path: Path) -> list[Path]:
    """Returns the photographs in a folder, or just `path` if it is not a folder."""
    found = list(find_images(path)) if os.path.isdir(path) else [path]
    if not found:
        raise CaptioningError(f"{path} holds no photographs. Check the path.")
    return found


def is_one_picture(given: object) -> bool:
    """Whether `given` is a single picture, although bytes, files and arrays are iterable too."""
    if isinstance(given, np.ndarray):
        return given.ndim in (2, 3)
    return hasattr(given, "read") or isinstance(given, bytes | bytearray | memoryview | Image.Image)


def as_source(photo: Picture) -> PictureSource:
    """Converts a caller's picture to a path, bytes or a PIL image, which can be loaded again."""
    if isinstance(photo, str | os.PathLike):
        return Path(photo)
    if isinstance(photo, Image.Image):
        return photo
    if isinstance(photo, np.ndarray):
        has_shape = photo.size and photo.ndim > 1 and photo.shape[2:] in CHANNELS
        if has_shape and photo.dtype == np.uint8:
            return Image.fromarray(photo.copy())
        remedy = "give uint8 values of (height, width, 3), in RGB order"
        raise UnreadableImage("The array", f"it is {photo.dtype} of {photo.shape}; {remedy}")
    if isinstance(photo, bytes | bytearray | memoryview):
        return bytes(photo)
    if hasattr(photo, "read") and not isinstance(photo, io.TextIOBase):
        try:
            if hasattr(photo, "seekable") and photo.seekable():
                photo.seek(0)  # as Pillow does
            return bytes(photo.read())
        except (OSError, ValueError) as error:
            raise UnreadableImage("The file", f"it cannot be read ({error}); open it") from error
    remedy = 'give a path, bytes, a file opened with "rb", a uint8 array or a PIL image'
    raise UnreadableImage("The photograph", f"it is a {type(photo).__name__}; {remedy}")


def load_image(source: PictureSource | IO[bytes], size: int) -> Image.Image:
    """Returns the picture in RGB, as an image viewer would show it.

    For speed, a large JPEG is decoded at a reduced size, with at least `size` pixels a side.
    """
    name = source if isinstance(source, Path) else "The image"
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    too_large = f"it has over {MAX_PIXELS // 10**6} megapixels; save a smaller copy"
    try:
        if isinstance(source, Image.Image):
            return as_shown(source)
        _add_heic()
        with _raised_limit, Image.open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(name, too_large)
            image.draft("RGB", (size, size))
            return as_shown(image)
    except Image.DecompressionBombError as error:
        raise UnreadableImage(name, too_large) from error
    except MemoryError:
        raise UnreadableImage(name, "it does not fit in memory; save a smaller copy") from None
    except FileNotFoundError as error:
        raise UnreadableImage(name, "no such file; check the path") from error
    except UnidentifiedImageError as error:
        reason = "it is empty or not an image; replace or remove it"
        if "HEIF" not in Image.OPEN and not isinstance(source, Image.Image) and _is_heic(source):
            reason = "HEIC needs the [heic] extra; `pip install pillow-heif`, or save it as JPEG"
        raise UnreadableImage(name, reason) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # by Pillow's decoders
        raise UnreadableImage(name, f"it cannot be read ({error}); replace or remove it") from error


def load_pixels(source: PictureSource | IO[bytes], size: int) -> np.ndarray:
    """Returns the picture as (size, size, 3) bytes.

    It is squashed to a square and not cropped, so that the model can attend to every part of it.
    """
    picture = load_image(source, 2 * size)
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))


def _is_heic(source: Path | IO[bytes]) -> bool:
    """Whether the first bytes are those of a HEIC file. An upload has no name to go by."""
    with source.open("rb") if isinstance(source, Path) else contextlib.nullcontext(source) as file:
        file.seek(4)
        return file.read(8) in (b"ftypheic", b"ftypheix", b"ftypmif1")


def as_shown(image: Image.Image) -> Image.Image:
    """Returns the image upright and in sRGB, with any transparency on white.

    This function and `in_srgb` are copied into the ONNX export's script.
    """
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    elif image.mode in ("I", "F"):  # these have no fixed range, so stretch them as viewers do
        levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        stretched = np.interp(levels, (levels.min(), levels.max()), (0, 255))
        image = Image.fromarray(stretched.round().astype(np.uint8))
    profile = image.info.get("icc_profile")
    if profile and image.mode in ("RGB", "RGBA", "CMYK"):
        image = in_srgb(image, profile)
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts from a colour profile, such as a phone's Display P3. A broken one is ignored."""
    mode = "RGBA" if image.mode == "RGBA" else "RGB"
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
    except ImageCms.PyCMSError:
        return image

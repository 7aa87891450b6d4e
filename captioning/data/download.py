"""Fetching files from COCO's host, with retries, and without fetching any byte twice."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import requests
from filelock import FileLock
from PIL import Image
from requests.adapters import HTTPAdapter
from tqdm import tqdm
from urllib3 import Retry

from captioning.data.dataset import Example
from captioning.data.images import UnreadableImage, load_pixels
from captioning.system import files
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError
from captioning.system.process import prefetch

# images.cocodataset.org names this bucket too, but its certificate does not.
COCO_URL = "https://s3.amazonaws.com/images.cocodataset.org"
TERMS = "https://cocodataset.org/#termsofuse"
ANNOTATION_BYTES, IMAGE_BYTES = 370_000_000, 170_000  # at the peak, and on average
THREADS = 16
# Retry waits out a busy or unreachable server for 14 s, but cannot continue a cut transfer.
RETRY = Retry(4, backoff_factor=1, status_forcelist=(429, *range(500, 600)), raise_on_status=False)
ATTEMPTS = 5  # in a row that gain nothing, each with those retries
ABSENT = (403, 404)  # S3 answers 403 for a file that it lacks
MOST_ABSENT = 50  # images in a row, after which it is the server that refuses us
REMEDY = (
    "Run the command again to go on from here. With no network, give a local copy instead: "
    "--data /path/to/coco (DATA= under make), a folder with annotations/, train2017/ and val2017/."
)

_session = requests.Session()
for _scheme in ("http://", "https://"):
    _session.mount(_scheme, HTTPAdapter(pool_maxsize=THREADS, max_retries=RETRY))


class NotOnServer(CaptioningError):
    pass


def coco_url(place: str) -> str:
    return f"{os.environ.get('CAPTIONING_COCO_URL', COCO_URL).rstrip('/')}/{place}"


@contextlib.contextmanager
def annotations(folder: Path, year: int) -> Iterator[zipfile.ZipFile]:
    """The official archive of a year's annotations, which is deleted once it has been read."""
    archive = folder / f"annotations_trainval{year}.zip"
    url = coco_url(f"annotations/{archive.name}")
    files.require_space(folder, ANNOTATION_BYTES, "COCO's annotations")
    if not archive.exists():
        log.info("Fetching COCO. Its terms of use are at %s", TERMS)
        with progress(range(0), "COCO annotations", "B", unit_scale=True) as bar:
            fetch(url, archive, bar)
    try:
        with zipfile.ZipFile(archive) as content:
            yield content
    except (zipfile.BadZipFile, zlib.error, KeyError) as error:
        archive.unlink()
        raise CaptioningError(f"{url} arrived damaged ({error}). {REMEDY}") from error
    archive.unlink()


def fetch_images(examples: Sequence[Example], lock: Path) -> None:
    """Fetch, in parallel, the files that are not there yet. One that the server lacks is named."""
    with FileLock(lock):
        missing = [example for example in examples if example.path and not example.path.exists()]
        count = f"{len(missing):,}"
        files.require_space(lock.parent, len(missing) * IMAGE_BYTES, f"{count} images")
        if missing:
            log.info("Fetching %s images, under their owners' licences: %s", count, TERMS)
        in_a_row, errors = 0, prefetch(_fetch_image, missing, THREADS)
        for error in progress(errors, "Downloading", "image", total=len(missing)):
            in_a_row = in_a_row + 1 if error else 0
            if error and in_a_row >= MOST_ABSENT:
                raise error


def _fetch_image(example: Example) -> NotOnServer | None:
    assert example.path and example.url
    original = example.path.with_name(f".{example.path.name}")
    try:
        fetch(example.url, original)
    except NotOnServer as error:
        log.warning("%s is not on the server (403 or 404).", example.url)
        return error
    if example.squash_to:
        with contextlib.suppress(UnreadableImage):  # screening will name it
            Image.fromarray(load_pixels(original, example.squash_to)).save(original, "JPEG")
    original.replace(example.path)
    return None


def fetch(url: str, path: Path, bar: "tqdm[int] | None" = None) -> None:
    """Download with retries. What has arrived waits in a .part file, and is not fetched twice."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    part.touch()
    failures, most = 0, part.stat().st_size
    while True:
        try:
            _append(url, part, bar)
            break
        except requests.RequestException as error:
            size = part.stat().st_size
            failures, most = (0, size) if size > most else (failures + 1, most)
            status = None if error.response is None else error.response.status_code
            cause = f"HTTP {status}" if status else f"the connection failed: {type(error).__name__}"
            if failures == ATTEMPTS:
                kind = NotOnServer if status in ABSENT else CaptioningError
                raise kind(f"{url} could not be fetched ({cause}). {REMEDY}") from error
            if failures == 1 and status not in ABSENT:
                log.warning("%s: %s. Trying again, for up to a minute.", url, cause)
    part.replace(path)


def _append(url: str, part: Path, bar: "tqdm[int] | None") -> None:
    have = part.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with _session.get(url, headers=headers, stream=True, timeout=(10, 30)) as response:
        if response.status_code == 416:  # the part is as long as the file, or longer
            part.write_bytes(b"")
        response.raise_for_status()
        have = have if response.status_code == 206 else 0
        if bar is not None:
            bar.reset(have + int(response.headers.get("Content-Length", 0)))
            bar.update(have)
        with part.open("ab" if have else "wb") as target:
            for block in response.iter_content(1 << 14):
                with files.naming_failures(part):
                    target.write(block)
                    target.flush()
                if bar is not None:
                    bar.update(len(block))

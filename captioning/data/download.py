"""Downloads files from COCO's host. It retries, and continues a transfer that was cut off."""

import contextlib
import functools
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

import requests
import tenacity
from filelock import FileLock
from PIL import Image
from requests.adapters import HTTPAdapter
from tqdm import tqdm

from captioning.data.dataset import Example
from captioning.data.images import UnreadableImage, load_pixels
from captioning.system import files
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError
from captioning.system.process import in_chunks

# images.cocodataset.org is the same bucket, but its certificate is not valid for that name.
COCO_URL = "https://s3.amazonaws.com/images.cocodataset.org"
TERMS = "https://cocodataset.org/#termsofuse"
ANNOTATION_BYTES = 370_000_000  # the archive and the files taken from it, together
IMAGE_BYTES = 170_000  # on average
THREADS = 16
# In seconds. Behind a firewall that drops packets, a request waits CONNECT_TIMEOUT for each of the
# host's addresses, and S3 has about eight. It is just over the 3 s at which TCP sends again.
CONNECT_TIMEOUT, READ_TIMEOUT = 3.05, 30
FIRST_WAIT = 0.5  # seconds before the first retry; it doubles with each, up to eight times this
PATIENCE = 60  # seconds without a new byte, after which a file is not tried again
ABSENT = (403, 404)  # S3 answers 403 for a file that it does not have
ABSENT_ATTEMPTS = 3  # such an answer is believed at this attempt
MOST_ABSENT = 50  # if this many images in a row are absent, the server is refusing us
LOCAL_COPY = (
    "If a firewall is in the way, set HTTPS_PROXY to your network's proxy, or give a local copy: "
    "--data /path/to/coco (DATA= under make), a folder with annotations/, train2017/ and val2017/."
)
REMEDY = f"Run the command again to continue the download. {LOCAL_COPY}"

_session = requests.Session()
for _scheme in ("http://", "https://"):
    _session.mount(_scheme, HTTPAdapter(pool_maxsize=THREADS))


class NotOnServer(CaptioningError):
    """The server answered, and does not have the file."""


@dataclass
class _Group:
    """What downloads that run side by side share, so that they warn once and stop together."""

    first_warning: threading.Lock = field(default_factory=threading.Lock)  # never released
    stopped: threading.Event = field(default_factory=threading.Event)


def coco_url(place: str) -> str:
    return f"{os.environ.get('CAPTIONING_COCO_URL', COCO_URL).rstrip('/')}/{place}"


@contextlib.contextmanager
def annotations(folder: Path, year: int) -> Iterator[zipfile.ZipFile]:
    """Downloads and opens the official archive of a year's annotations, and deletes it afterwards.

    Close every member that you open: it holds the archive open, and Windows cannot delete an open
    file.
    """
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
    """Downloads the missing images in parallel. One that the server lacks is named and left out."""
    with FileLock(lock):
        missing = [example for example in examples if example.path and not example.path.exists()]
        count = f"{len(missing):,}"
        files.require_space(lock.parent, len(missing) * IMAGE_BYTES, f"{count} images")
        if missing:
            log.info("Fetching %s images, under their owners' licences: %s", count, TERMS)
        group, pool = _Group(), ThreadPoolExecutor(THREADS)
        fetch_one = functools.partial(_fetch_image, group=group)
        # In chunks, because `map` would queue all 118,000 images at once.
        errors = (x for chunk in in_chunks(missing, 1000) for x in pool.map(fetch_one, chunk))
        absent_in_a_row = 0
        try:
            for error in progress(errors, "Downloading", "image", total=len(missing)):
                absent_in_a_row = absent_in_a_row + 1 if error else 0
                if error and absent_in_a_row >= MOST_ABSENT:
                    raise error
        finally:  # after a failure or Ctrl-C, the other threads must not go on retrying
            group.stopped.set()
            pool.shutdown(cancel_futures=True)


def _fetch_image(example: Example, group: _Group) -> NotOnServer | None:
    """Downloads one image. If the server lacks it, the error is returned and not raised."""
    assert example.path and example.url
    original = example.path.with_name(f".{example.path.name}")
    try:
        fetch(example.url, original, group=group)
    except NotOnServer as error:
        log.warning("%s is not on the server (403 or 404).", example.url)
        return error
    if example.squash_to:
        with contextlib.suppress(UnreadableImage):  # it is reported later, with other bad images
            Image.fromarray(load_pixels(original, example.squash_to)).save(original, "JPEG")
    original.replace(example.path)
    return None


def fetch(
    url: str, path: Path, bar: "tqdm[int] | None" = None, group: _Group | None = None
) -> None:
    """Downloads `url` to `path`, and retries until no new byte has come for PATIENCE seconds.

    The bytes so far are kept in a .part file, so a retry or a later run continues from there.
    """
    group = group or _Group()
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    part.touch()
    first_reached = {part.stat().st_size: monotonic()}  # when the file first had each size

    def give_up(state: tenacity.RetryCallState) -> bool:
        if group.stopped.is_set():
            return True
        if _status(_error_of(state)) in ABSENT:
            return state.attempt_number >= ABSENT_ATTEMPTS
        first_reached.setdefault(part.stat().st_size, monotonic())
        return monotonic() - first_reached[max(first_reached)] >= PATIENCE

    def warn(state: tenacity.RetryCallState) -> None:
        error = _error_of(state)
        if _status(error) not in ABSENT and group.first_warning.acquire(blocking=False):
            log.warning("%s: %s. Trying again for a minute. %s", url, _cause(error), LOCAL_COPY)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(requests.RequestException),
        stop=give_up,
        wait=tenacity.wait_exponential(multiplier=FIRST_WAIT, max=8 * FIRST_WAIT),
        before_sleep=warn,
        reraise=True,
    )
    try:
        retrying(_append, url, part, bar)
    except requests.RequestException as error:
        kind = NotOnServer if _status(error) in ABSENT else CaptioningError
        raise kind(f"{url} could not be fetched ({_cause(error)}). {REMEDY}") from error
    part.replace(path)


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _status(error: BaseException | None) -> int | None:
    """Returns the HTTP status that a request failed with, or None if the connection failed."""
    return error.response.status_code if isinstance(error, requests.HTTPError) else None


def _cause(error: BaseException | None) -> str:
    status = _status(error)
    return f"HTTP {status}" if status else f"the connection failed: {type(error).__name__}"


def _append(url: str, part: Path, bar: "tqdm[int] | None") -> None:
    """Requests the bytes that `part` still lacks, and writes them to its end as they arrive."""
    have = part.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    timeout = CONNECT_TIMEOUT, READ_TIMEOUT
    with _session.get(url, headers=headers, stream=True, timeout=timeout) as response:
        if response.status_code == 416:  # the part is no shorter than the file, so start again
            part.write_bytes(b"")
        response.raise_for_status()
        have = have if response.status_code == 206 else 0  # any other status sends the whole file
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

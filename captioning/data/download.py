"""Fetching COCO: the annotations, then only the images that are needed."""

import os
import shutil
import threading
import time
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import requests
from filelock import FileLock
from tqdm import tqdm

from captioning.system import files
from captioning.system.console import log, progress
from captioning.system.errors import CaptioningError
from captioning.system.process import prefetch

# images.cocodataset.org names this bucket too, but its certificate does not.
COCO_URL = "https://s3.amazonaws.com/images.cocodataset.org"
ARCHIVE = "annotations/annotations_trainval2017.zip"
CAPTIONS = ("annotations/captions_train2017.json", "annotations/captions_val2017.json")
BOXES = "annotations/instances_val2017.json"
ANNOTATION_BYTES, IMAGE_BYTES = 370_000_000, 170_000  # at the peak, and on average
TERMS = "https://cocodataset.org/#termsofuse"
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)  # seconds between attempts that gain nothing
ABSENT = (403, 404)  # S3 answers 403 for a file that it lacks
ABSENT_TRIES = 3
MOST_ABSENT = 50  # images in a row, after which it is the server that refuses us
REMEDY = (
    "Run the command again to go on from here. With no network, give a local copy instead: "
    "--data /path/to/coco (DATA= under make), a folder with annotations/, train2017/ and val2017/."
)

_thread = threading.local()


class NotOnServer(CaptioningError):
    pass


def coco_url(place: str) -> str:
    return f"{os.environ.get('CAPTIONING_COCO_URL', COCO_URL).rstrip('/')}/{place}"


def coco_annotations(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".annotations.lock"):
        if all((folder / name).exists() for name in CAPTIONS):
            return
        files.require_space(folder, ANNOTATION_BYTES, "COCO's annotations")
        if not (archive := folder / Path(ARCHIVE).name).exists():
            log.info("Fetching COCO. Its terms of use are at %s", TERMS)
            with progress(range(0), "COCO annotations", "B", unit_scale=True) as bar:
                fetch(coco_url(ARCHIVE), archive, bar)
        try:
            with zipfile.ZipFile(archive) as content:
                for name in (*{BOXES}.intersection(content.namelist()), *CAPTIONS):
                    with files.atomic(folder / name) as temporary, temporary.open("wb") as target:
                        shutil.copyfileobj(content.open(name), target)
        except (zipfile.BadZipFile, zlib.error, KeyError) as error:
            archive.unlink()
            raise CaptioningError(
                f"{coco_url(ARCHIVE)} arrived damaged ({error}). {REMEDY}"
            ) from error
        archive.unlink()


def fetch_images(urls: Mapping[Path, str], lock: Path) -> None:
    """Fetch, in parallel, the files that are not there yet. One that the server lacks is named."""

    def one(path: Path) -> NotOnServer | None:
        try:
            fetch(urls[path], path)
        except NotOnServer as error:
            log.warning("%s is not on the server (403 or 404).", urls[path])
            return error
        return None

    with FileLock(lock):
        missing = [path for path in urls if not path.exists()]
        files.require_space(lock.parent, len(missing) * IMAGE_BYTES, f"{len(missing):,} images")
        if missing:
            log.info(
                "Fetching %s images, under their owners' licences: %s", f"{len(missing):,}", TERMS
            )
        in_a_row, fetched = 0, prefetch(one, missing, 16)
        for absent in progress(fetched, "Downloading", "image", total=len(missing)):
            if (in_a_row := in_a_row + 1 if absent else 0) >= MOST_ABSENT and absent:
                raise absent


def fetch(url: str, path: Path, bar: "tqdm[int] | None" = None) -> None:
    """Download with retries. What has arrived waits in a .part file, and is not fetched twice."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    failures, most = 0, _size(part)
    while True:
        try:
            _continue(url, part, bar)
            break
        except requests.RequestException as error:
            failures, most = (0, _size(part)) if _size(part) > most else (failures + 1, most)
            status = None if error.response is None else error.response.status_code
            cause = f"HTTP {status}" if status else f"the connection failed: {type(error).__name__}"
            if failures > len(PAUSES) or (status in ABSENT and failures >= ABSENT_TRIES):
                kind = NotOnServer if status in ABSENT else CaptioningError
                raise kind(f"{url} could not be fetched ({cause}). {REMEDY}") from error
            if failures == ABSENT_TRIES:
                log.warning("%s: %s. Trying again, for about a minute.", url, cause)
            time.sleep(PAUSES[max(failures - 1, 0)])
    part.replace(path)


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _continue(url: str, part: Path, bar: "tqdm[int] | None") -> None:
    if not hasattr(_thread, "session"):
        _thread.session = requests.Session()
    have = _size(part)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with _thread.session.get(url, headers=headers, stream=True, timeout=(10, 30)) as response:
        if response.status_code == 416:  # the part is as long as the file, or longer
            part.unlink()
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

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

from captioning import files
from captioning.console import log, progress
from captioning.errors import CaptioningError
from captioning.threads import prefetch

# images.cocodataset.org names this bucket too, but its certificate does not.
COCO_URL = "https://s3.amazonaws.com/images.cocodataset.org"
ARCHIVE = "annotations/annotations_trainval2017.zip"
CAPTIONS = ("annotations/captions_train2017.json", "annotations/captions_val2017.json")
BOXES = "annotations/instances_val2017.json"
ANNOTATION_BYTES, IMAGE_BYTES = 370_000_000, 170_000  # at the peak, and on average
PAUSES = (0.25, 0.5, 1.0, 2.0)  # seconds between attempts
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

    def one(path: Path) -> None:
        try:
            fetch(urls[path], path)
        except NotOnServer:
            log.warning("%s is not on the server (404).", urls[path])

    with FileLock(lock):
        missing = [path for path in urls if not path.exists()]
        files.require_space(lock.parent, len(missing) * IMAGE_BYTES, f"{len(missing):,} images")
        for _ in progress(prefetch(one, missing, 16), "Downloading", "image", total=len(missing)):
            pass


def fetch(url: str, path: Path, bar: "tqdm[int] | None" = None) -> None:
    """Download with retries. What has arrived waits in a .part file, and is not fetched twice."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    for pause in (*PAUSES, None):
        try:
            _continue(url, part, bar)
            break
        except requests.RequestException as error:
            if pause is None:
                status = None if error.response is None else error.response.status_code
                cause = (
                    f"HTTP {status}" if status else f"the connection failed: {type(error).__name__}"
                )
                kind = NotOnServer if status == 404 else CaptioningError
                raise kind(f"{url} could not be fetched ({cause}). {REMEDY}") from error
            time.sleep(pause)
    part.replace(path)


def _continue(url: str, part: Path, bar: "tqdm[int] | None") -> None:
    if not hasattr(_thread, "session"):
        _thread.session = requests.Session()
    have = part.stat().st_size if part.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with _thread.session.get(url, headers=headers, stream=True, timeout=(2, 30)) as response:
        if response.status_code == 416:  # the part is as long as the file, or longer
            part.unlink()
        response.raise_for_status()
        have = have if response.status_code == 206 else 0
        if bar is not None:
            bar.reset(have + int(response.headers.get("Content-Length", 0)))
            bar.update(have)
        with part.open("ab" if have else "wb") as target:
            for block in response.iter_content(1 << 16):
                target.write(block)
                if bar is not None:
                    bar.update(len(block))

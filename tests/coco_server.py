"""A small stand-in for COCO's host, on loopback."""

import io
import json
import threading
import time
import zipfile
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

ARCHIVE = "/annotations/annotations_trainval2017.zip"


def photograph(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(image := io.BytesIO(), "JPEG")
    return image.getvalue()


def site_2014(captions):
    """Path -> content, for val2014 with these captions by id. Each image has a dog and a crowd."""
    images = [
        {"id": n, "file_name": f"COCO_val2014_{n:012}.jpg", "width": 16, "height": 16}
        for n in captions
    ]
    texts = [{"image_id": n, "caption": text} for n in captions for text in captions[n]]
    box = {"category_id": 1, "bbox": [4, 0, 8, 16], "segmentation": [[4, 0, 12, 0, 8, 16]]}
    boxes = [box | {"id": 2 * n + c, "image_id": n, "iscrowd": c} for n in captions for c in (0, 1)]
    common = {"images": images, "categories": [{"id": 1, "name": "dog"}]}
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        for kind, annotations in (("captions", texts), ("instances", boxes)):
            content = json.dumps(common | {"annotations": annotations})
            members.writestr(f"annotations/{kind}_val2014.json", content)
    photographs = {f"/val2014/{image['file_name']}": photograph(image["id"]) for image in images}
    return photographs | {ARCHIVE.replace("2017", "2014"): archive.getvalue()}


def site(train, val):
    """Path -> content."""
    content, archive = {}, io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for split, ids in (("train", range(train)), ("val", range(train, train + val))):
            annotations = {
                "images": [{"id": n, "file_name": f"{n:012}.jpg"} for n in ids],
                "annotations": [
                    {"image_id": n, "caption": f"thing {n % 7}" + " here" * (n % 3)} for n in ids
                ],
                "padding": "." * 200_000,  # so that half of the archive is more than one block
            }
            members.writestr(f"annotations/captions_{split}2017.json", json.dumps(annotations))
            content |= {f"/{split}2017/{n:012}.jpg": photograph(n) for n in ids}
        nothing = {"images": [], "annotations": [], "categories": []}
        members.writestr("annotations/instances_val2017.json", json.dumps(nothing))
    return content | {ARCHIVE: archive.getvalue()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((self.path, start))
        fault = server.faults[self.path].pop(0) if server.faults[self.path] else None
        if isinstance(fault, int):
            return self.send_error(fault)
        if start >= len(server.content[self.path]):
            return self.send_error(416)
        body = server.content[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        with suppress(ConnectionError):
            self.end_headers()
            time.sleep(server.delay)
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        return None

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(train=12, val=4, delay=0.0):
    """`faults[path]` lists what goes wrong on the next requests: a status, or "cut"."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.content, server.delay = site(train, val), delay
        server.requests, server.faults = [], defaultdict(list)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

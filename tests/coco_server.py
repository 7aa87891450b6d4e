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
            for n in ids:
                pixels = np.random.default_rng(n).integers(0, 256, (16, 16, 3), np.uint8)
                Image.fromarray(pixels).save(image := io.BytesIO(), "JPEG")
                content[f"/{split}2017/{n:012}.jpg"] = image.getvalue()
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

"""A small stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
ROUTE = re.compile(
    r"(/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/[^/]+/?(.*))?"
)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        api, name, verb, file = ROUTE.fullmatch(unquote(urlsplit(self.path).path)).groups()
        if not (folder := self.server.repositories.get(name)):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            return b""
        sizes = {p.relative_to(folder).as_posix(): p.stat().st_size for p in folder.rglob("*.*")}
        if verb == "tree":
            listing = [{"type": "file", "path": p, "size": n, "oid": p} for p, n in sizes.items()]
        else:
            listing = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": p} for p in sizes]}
        body = json.dumps(listing).encode() if api else (folder / file).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@contextmanager
def hub(repositories, cache):
    """`repositories` maps owner/name to a folder. Yields the variables that lead a process here."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}"
            yield {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        finally:
            server.shutdown()

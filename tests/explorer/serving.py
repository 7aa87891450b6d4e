import threading
from contextlib import contextmanager

from captioning.explorer import server

GATEWAY = "https://gateway.test"


@contextmanager
def serving(session, port=0):
    with server.listen(session, "127.0.0.1", port, [GATEWAY]) as (running, address):
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield address
        running.shutdown()

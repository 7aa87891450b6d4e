"""How long the explorer keeps its user waiting: from an action in Chromium to both captions."""

import json
import shutil
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from playwright.sync_api import sync_playwright

import captioning
from captioning.explorer import server, session
from captioning.runs.models import SMALL_DEMOS

SETTLED = "document.querySelector('#models').ariaBusy === 'false'"


def main() -> None:
    models = {name: captioning.load(name) for name in SMALL_DEMOS}
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, action: Callable[..., object], *arguments: Any) -> None:
        start = time.perf_counter()
        action(*arguments)
        tab.wait_for_function(f"() => {SETTLED}")
        seconds[name].append(time.perf_counter() - start)

    with (
        server.listen(session.Session(models), "127.0.0.1", 0) as (running, address),
        sync_playwright() as playwright,
    ):
        threading.Thread(target=running.serve_forever, daemon=True).start()
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        timed("opening the page", tab.goto, address)
        for photo in server.PHOTOS[:-1]:  # the page opens on the last
            timed("a new photograph", tab.set_input_files, "#file", photo)
            tab.fill("[name=right]", "50")
            timed("steering", tab.press, "[name=right]", "Enter")
            tab.fill("#text", "two people")
            timed("forcing", tab.press, "#text", "Enter")
        with tempfile.TemporaryDirectory() as folder, Image.open(server.PHOTOS[0]) as small:
            small.resize((4000, 3000)).save(Path(folder, "large.jpg"))
            timed(
                "a photograph of 12 megapixels", tab.set_input_files, "#file", f"{folder}/large.jpg"
            )
        running.shutdown()
    for name, times in seconds.items():
        print(f"{name}: median {statistics.median(times):.2f} s, at most {max(times):.2f} s")
    print(json.dumps({name: round(statistics.median(x), 2) for name, x in seconds.items()}))


if __name__ == "__main__":
    main()

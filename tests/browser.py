"""A real browser, for the report and the explorer."""

import re
import shutil
from contextlib import contextmanager

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

# For each of 3x3 cells, whether the canvas leaves its centre undimmed.
LIT = """canvas => {
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const at = (cell, side) => Math.floor((cell + 0.5) * side / 3);
    return [0, 1, 2].map(r => [0, 1, 2].map(c =>
        !pixels.data[4 * (at(r, canvas.height) * canvas.width + at(c, canvas.width)) + 3]));
}"""
OVERFLOWING = """selector => [...document.querySelectorAll(selector)]
    .filter(e => e.checkVisibility() && e.getBoundingClientRect().right > innerWidth + 1
        || e.matches("td") && e.scrollWidth > e.clientWidth + 1)
    .map(e => e.textContent)"""


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@contextmanager
def visit(browser, address, **options):
    """A tab, which must end with no script error and no request to anywhere else."""
    tab, requests, errors = browser.new_page(**options), [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
    tab.on("pageerror", errors.append)
    tab.goto(address)
    yield tab
    assert not [url for url in requests if not url.startswith((address, "data:", "blob:"))]
    assert not [error for error in errors if not re.search("400|410|ERR_CONNECTION", str(error))]
    tab.close()


def brightness(tab, part):
    """From 0 to 255, of the page's `color` or `backgroundColor`."""
    colour = tab.evaluate(f"getComputedStyle(document.body).{part}")
    return sum(map(int, colour[4:-1].split(","))) / 3

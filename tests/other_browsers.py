"""Firefox and WebKit, as Debian ships them: firefox-esr, and webkit2gtk-driver with xvfb.

Playwright drives only its own builds of these. Both browsers take the commands of the WebDriver
standard: WebKit's driver over HTTP, and Firefox itself over its Marionette socket.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import requests

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
WEBKIT = shutil.which("xvfb-run") and shutil.which("WebKitWebDriver")
each_browser = pytest.mark.parametrize(
    "name",
    [
        pytest.param("firefox", marks=pytest.mark.skipif(not FIREFOX, reason="needs firefox-esr")),
        pytest.param(
            "webkit",
            marks=pytest.mark.skipif(not WEBKIT, reason="needs webkit2gtk-driver and xvfb"),
        ),
    ],
)
# Each command's name in Marionette, and its route over HTTP.
COMMANDS = {
    "open": ("WebDriver:Navigate", "url"),
    "reload": ("WebDriver:Refresh", "refresh"),
    "run": ("WebDriver:ExecuteScript", "execute/sync"),
    "act": ("WebDriver:PerformActions", "actions"),
    "resize": ("WebDriver:SetWindowRect", "window/rect"),
}
# Firefox sends whatever is not for this machine to a port where nothing listens.
NO_NETWORK = {"network.proxy.type": 1, "network.proxy.failover_direct": False} | {
    f"network.proxy.{kind}{part}": value
    for kind in ("http", "ssl")
    for part, value in (("", "127.0.0.1"), ("_port", 9))
}


def until(ready, seconds=60):
    """Calls `ready` until it gives something true without a connection error, and returns that."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if found := ready():
                return found
        time.sleep(0.05)
    raise TimeoutError(f"Not ready after {seconds} seconds.")


class Tab:
    def __init__(self, send):
        self.send = send

    def open(self, address):
        self.send("resize", width=1280, height=900)
        self.send("open", url=address)

    def reload(self):
        self.send("reload")

    def run(self, function, *arguments):
        """Calls a JavaScript function in the page."""
        return self.send("run", script=f"return ({function})(...arguments)", args=arguments)

    def on(self, selector, function):
        """Returns what `function` gives for each element that matches `selector`."""
        return self.run(f"x => [...document.querySelectorAll(x)].map({function})", selector)

    def wait_for(self, selector):
        until(lambda: self.on(selector, "x => 1"))

    def point(self, selector, at=(0.5, 0.5), to=None, press=False):
        """Moves the mouse to a place in an element. It may then click, or drag to another."""
        left, top, width, height = self.run(
            """selector => {
                const element = document.querySelector(selector);
                element.scrollIntoView({ block: "center" });
                const box = element.getBoundingClientRect();
                return [box.left, box.top, box.width, box.height];
            }""",
            selector,
        )

        def move(x, y):
            return {"type": "pointerMove", "x": int(left + x * width), "y": int(top + y * height)}

        steps = [move(*at)]
        if press or to:
            down, up = ({"type": f"pointer{way}", "button": 0} for way in ("Down", "Up"))
            steps += [down, move(*to), up] if to else [down, up]
        self.send("act", actions=[{"type": "pointer", "id": "mouse", "actions": steps}])

    def click(self, selector):
        self.point(selector, press=True)


@contextmanager
def _running(*command):
    """Runs a program, and afterwards stops it with all that it started."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **quiet)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _firefox(folder):
    port = _free_port()
    preferences = (NO_NETWORK | {"marionette.port": port}).items()
    lines = [f"user_pref({json.dumps(key)}, {json.dumps(x)});" for key, x in preferences]
    (folder / "user.js").write_text("\n".join(lines))
    with (
        _running(FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", folder),
        until(lambda: socket.create_connection(("127.0.0.1", port), 60)) as connection,
        connection.makefile("rb") as answers,
    ):

        def receive():  # a message is its length, a colon, and JSON
            length = b"".join(iter(lambda: answers.read(1) or b":", b":"))
            return json.loads(answers.read(int(length)))

        def send(command, **parameters):
            message = json.dumps([0, 1, COMMANDS.get(command, [command])[0], parameters]).encode()
            connection.sendall(b"%d:%s" % (len(message), message))
            *_, error, result = receive()
            assert not error, error
            return result and result.get("value")

        receive()  # its greeting
        send("WebDriver:NewSession")
        yield send


@contextmanager
def _webkit(folder):
    port = _free_port()
    address = f"http://127.0.0.1:{port}"

    def post(route, **parameters):
        answer = requests.post(f"{address}/{route}", json=parameters, timeout=60)
        assert answer.ok, answer.text
        return answer.json()["value"]

    screen = ["xvfb-run", "--auto-servernum", f"--auth-file={folder / 'auth'}"]
    with _running(*screen, WEBKIT, f"--port={port}"):
        until(lambda: requests.get(f"{address}/status", timeout=60).ok)
        session = post("session", capabilities={})["sessionId"]
        yield lambda command, **x: post(f"session/{session}/{COMMANDS[command][1]}", **x)


@contextmanager
def browser_tab(name, folder):
    """A tab of "firefox" or "webkit", which keeps its files in the new `folder`."""
    folder.mkdir()
    with {"firefox": _firefox, "webkit": _webkit}[name](folder) as send:
        yield Tab(send)

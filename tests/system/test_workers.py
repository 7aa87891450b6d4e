"""Worker processes save and stop, however their parent is stopped."""

import os
import signal
import subprocess
import sys

import pytest

# The workers hold their signals, as training does during a step.
PROGRAM = """
import os, signal, time
from captioning.system import process

def work():
    signal.signal(signal.SIGTERM, process.terminate)
    try:
        with process.held_signals() as received:
            os.write(1, b"working\\n")
            while not received:
                time.sleep(0.01)
            time.sleep(0.2)
        time.sleep(30)
    except KeyboardInterrupt:
        os.write(1, b"saved\\n")

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    workers = [process.Worker(work) for _ in range(2)]
    try:
        os.write(1, b"working\\n")
        time.sleep(30)
    finally:
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()
"""


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)]
)
def test_workers_stop_with_their_parent(tmp_path, send, number):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    parent = subprocess.Popen(
        [sys.executable, script], stdout=subprocess.PIPE, start_new_session=True
    )
    assert [parent.stdout.readline() for _ in range(3)] == [b"working\n"] * 3
    send(parent.pid, number)
    assert parent.communicate(timeout=20)[0] == b"saved\n" * 2

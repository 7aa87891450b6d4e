"""Run by test_released_formats.py under the code of format 2, to stop three runs from its demo."""

import json
import sys
from pathlib import Path

import captioning
from captioning.training import finishing, loop

if __name__ == "__main__":
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    assert Path(captioning.__file__).is_relative_to(folder)
    finishing.OVERLAYS = 0
    captioning.train(captioning.Config(**settings, out=folder / "unbroken"))
    rate = loop.learning_rate

    def stop(*_):
        raise KeyboardInterrupt

    for name, last in (("second epoch", 3), ("first epoch", 1), ("encoding", None)):
        loop.learning_rate = lambda *given, n=last: stop() if given[1] == n else rate(*given)
        if last is None:
            loop.Trainer.__init__ = stop
        try:
            captioning.train(captioning.Config(**settings, out=folder / name))
        except KeyboardInterrupt:
            continue

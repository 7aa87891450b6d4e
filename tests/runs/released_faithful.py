"""Run by test_released_formats.py under the code of format 4, to begin a faithful run and stop."""

import contextlib
import json
import os
import sys
from pathlib import Path

import captioning
from captioning.encoders.cache import FeatureCache

if __name__ == "__main__":
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    assert Path(captioning.__file__).is_relative_to(folder)
    os.chdir(folder)

    def stop(*_):
        raise KeyboardInterrupt

    FeatureCache.fill = stop
    with contextlib.suppress(KeyboardInterrupt):
        captioning.train(captioning.Config.from_preset("faithful", **settings))

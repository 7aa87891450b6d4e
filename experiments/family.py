"""Every score and window, soft and hard, on scenes. Flags go on to `captioning compare`."""

import sys

from captioning.cli import main
from captioning.model.attention.scores import SCORES
from captioning.model.attention.windows import WINDOWS

EPOCHS = 4  # half the default, since there are twenty runs
VARIANTS = {
    **{name: f"--score {name}" for name in SCORES if name != "additive"},
    **{name: f"--window {name}" for name in WINDOWS if name != "global"},
    "intra": "--intra",
}

if __name__ == "__main__":
    arms = [
        f"--arm={kind} {name}={kind} {flags}"
        for name, flags in VARIANTS.items()
        for kind in ("soft", "hard")
    ]
    sys.exit(main(["compare", *arms, f"--epochs={EPOCHS}", *sys.argv[1:]]))

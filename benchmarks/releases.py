"""Compares whole default runs with those of another checkout, such as the last release.

    git worktree add ../old COMMIT
    python -m benchmarks.releases ../old --data coco-wide

Each arm is trained by both checkouts in turn, as users would train it, on features that are already
cached. The first seed is timed. The others only add to the mean validation CIDEr, so a finished run
of theirs is reused. Unix only.
"""

import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tyro

from benchmarks.timing import Cost, command_cost, processor
from captioning.system import files

HERE = Path(__file__).parents[1]
ARMS = {"soft": ["soft"], "hard": ["hard"], "xu": ["soft", "--decoder", "xu"]}


def train(checkout: Path, flags: list[str], out: Path) -> Cost:
    """METEOR is left out, as it is unless its extra is installed."""
    environment = {"PYTHONPATH": str(checkout.absolute()), "CAPTIONING_METEOR": "0"}
    return command_cost(["train", *flags, "--out", str(out)], environment)


def main(
    old: tyro.conf.Positional[Path],
    data: str = "coco-wide",
    seeds: tuple[int, ...] = (0, 1, 2),
    out: Path = Path("runs/releases"),
) -> None:
    """Writes results.json in the folder of --out, after each arm.

    Args:
        old: The checkout to compare this one with.
        data: The data set. Its features must be in the cache already.
        seeds: The seeds to train. The first is timed, and so must not have a run yet.
        out: The folder for the runs.
    """
    if any(out.glob(f"*-seed{seeds[0]}")):
        sys.exit(
            f"{out} has a run of seed {seeds[0]}, which could not be timed. Give another --out."
        )
    results: dict[str, Any] = {"processor": processor(), "cores": os.cpu_count(), "seeds": seeds}
    for arm, flags in ARMS.items():
        for side, checkout in (("old", old), ("new", HERE)):
            ciders = []
            for seed in seeds:
                folder = out / f"{side}-{arm}-seed{seed}"
                if not (folder / "summary.json").exists():
                    cost = train(checkout, [*flags, "--data", data, "--seed", str(seed)], folder)
                summary = files.read_json(folder / "summary.json")
                ciders.append(summary["val_cider"])
                if seed == seeds[0]:
                    timed = cost._asdict() | {"steps_seconds": summary["seconds"]}
            results.setdefault(arm, {})[side] = timed | {"val_cider": ciders}
            print(arm, side, timed, f"validation CIDEr {statistics.fmean(ciders):.1f}", flush=True)
        files.write_json(out / "results.json", results)

    def one_of_two(number: int) -> Cost:
        flags = ["soft", "--data", data, "--seed", str(seeds[0])]
        return train(HERE, flags, out / f"together{number}-seed{seeds[0]}")

    with ThreadPoolExecutor(2) as pool:
        results["together_seconds"] = max(cost.seconds for cost in pool.map(one_of_two, (1, 2)))
    print(f"Two soft runs together: {results['together_seconds']:.0f} s")
    files.write_json(out / "results.json", results)


if __name__ == "__main__":
    tyro.cli(main)

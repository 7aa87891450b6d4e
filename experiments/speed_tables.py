"""The tables of docs/performance.md, from what the benchmarks wrote in results/bench/."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from captioning.system import files
from captioning.viz.tables import Table
from experiments.trials import RESULTS

ARMS = {"soft": "soft", "hard": "hard", "xu": "soft --decoder xu"}
RATIOS = {  # by their keys in the benchmark's JSON
    "train_7x7": "Training speed over plain, votes, 7x7x2048",
    "train_14x14": "The same at 14x14x512",
    "train_xu_7x7": "Training speed over plain, xu, 7x7x2048",
    "train_xu_14x14": "The same at 14x14x512",
    "beam": "Beam search's speed over plain, votes",
    "beam_xu": "The same under xu",
    "marginal_cost": "Time of beam search by the marginal over one cell",
}


def _read(name: str) -> Any:
    return files.read_json(RESULTS / "bench" / f"{name}.json")


def _default_job() -> Table:
    found = _read("cpu")
    columns = {
        "ms a step": "{ms:.0f}",
        "share of the matrix-multiply rate": "{share:.0%} of {gflops:.0f} GFLOP/s",
        "operations on a GPU": "{operations:,}",
        "waits for a GPU": "{waits}",
    }
    rows = []
    for arm, name in ARMS.items():
        own = {key.removeprefix(f"job_{arm}_"): value for key, value in found.items()}
        rows.append([name, *(form.format_map(own) for form in columns.values())])
    return Table(["run", *columns], rows)


def _against_plain() -> Table:
    found = _read("cpu")
    return Table(["", "ratio"], [[name, f"{found[key]:.2f}"] for key, name in RATIOS.items()])


def _releases() -> Table:
    found, rows = _read("releases"), []
    for arm, name in ARMS.items():
        old, new = found[arm]["old"], found[arm]["new"]
        times = [
            f"{old[key]:.0f} → {new[key]:.0f} ({old[key] / new[key]:.2f}x)"
            for key in ("steps_seconds", "seconds")
        ]
        ciders = " → ".join(f"{fmean(side['val_cider']):.1f}" for side in (old, new))
        rows.append([name, *times, f"{old['megabytes']:,} → {new['megabytes']:,}", ciders])
    both = found["together_seconds"]
    ratio = both / found["soft"]["new"]["seconds"]
    rows.append(["two soft runs at once", "", f"{both:.0f} ({ratio:.2f} times one)", "", ""])
    return Table(
        ["run", "training steps, s", "whole command, s", "peak MB", "validation CIDEr"], rows
    )


def _peer() -> Table:
    found = _read("peer")["ms"]
    rows = [
        [side, *(f"{ms[side]:.0f} ({ms['att2in2'] / ms[side]:.2f}x)" for ms in found.values())]
        for side in found["fp32"]
    ]
    return Table(["model, optimiser", *(f"ms a step, {precision}" for precision in found)], rows)


def _commands() -> Table:
    seconds = _read("commands")["commands"]
    seconds |= {f"explorer: {action}": x for action, x in _read("page").items()}
    return Table(["command", "seconds"], [[name, f"{x:.1f}"] for name, x in seconds.items()])


TABLES: dict[str, Callable[[], Table]] = {
    "default-job": _default_job,
    "benchmark": _against_plain,
    "releases": _releases,
    "peer": _peer,
    "commands": _commands,
}

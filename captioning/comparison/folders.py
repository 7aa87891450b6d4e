"""Finds the runs in a folder that `compare` wrote, and the name of each one's arm.

`compare` lists its runs in runs.json, among the report's files. A run's own record of its arm is
not enough: `compare` reuses finished runs, which may have been trained under another name.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from captioning.runs.folder import Run
from captioning.runs.formats import read_record, write_record
from captioning.system.console import log
from captioning.system.errors import CaptioningError

LIST = "runs.json"


def files_folder(page: Path) -> Path:
    """Returns the folder beside a report's page that holds its tables and plots."""
    return page.with_name(f"{page.stem}-files")


def comparison_page(out: Path, data_name: str) -> Path:
    """Returns where `compare` writes its report."""
    return out / f"{data_name}-compare.html"


def remember_runs(page: Path, runs: Sequence[dict[str, Any]]) -> None:
    """Adds `runs` to the list of a comparison. Each has a folder, arm, seed and train_images.

    An earlier entry is replaced if it has the same folder, or the same arm, seed and size.
    """

    def role(run: dict[str, Any]) -> tuple[Any, ...]:
        return run["arm"], run["seed"], run["train_images"]

    file = files_folder(page) / LIST
    folders, roles = {run["folder"] for run in runs}, set(map(role, runs))
    earlier = read_record(file)["runs"] if file.exists() else []
    kept = [run for run in earlier if run["folder"] not in folders and role(run) not in roles]
    write_record(file, {"runs": [*kept, *runs]})


def runs_in(folder: Path) -> dict[Path, str | None]:
    """Returns the run folders that `folder` stands for, each with its arm if `compare` named it.

    `folder` is one run, the --out of `compare`, the folder of its report's files, or any other
    folder that holds runs.
    """
    if Run(folder).config_file.exists():
        return {folder: None}
    if (folder / LIST).is_file() and folder.resolve().name.endswith("-compare-files"):
        return _listed(folder / LIST, folder.resolve().parent)
    inside = [path for path in sorted(folder.glob("*")) if Run(path).config_file.is_file()]
    lists = sorted(folder.glob(f"*-compare-files/{LIST}"))
    if len(lists) > 1:
        raise CaptioningError(
            f"{folder} holds comparisons on several data sets, whose scores cannot be compared. "
            f"Give one of these folders: {', '.join(str(file.parent) for file in lists)}."
        )
    if not lists:
        return dict.fromkeys(inside or [folder])  # opening `folder` then says why it is no run
    listed = _listed(lists[0], folder)
    for other in inside:
        if other not in listed:
            log.info(
                "%s is left out, as it is not part of the comparison. Name it to add it.", other
            )
    return listed


def _listed(file: Path, out: Path) -> dict[Path, str | None]:
    """Leaves out the listed runs that were never started, or have been deleted."""
    arms = {out / run["folder"]: run["arm"] for run in read_record(file)["runs"]}
    return {folder: arm for folder, arm in arms.items() if Run(folder).config_file.exists()}

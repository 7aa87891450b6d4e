"""Where a script that measures the demo models writes its one result file."""

from pathlib import Path

from captioning import CaptioningError
from captioning.runs.models import DEMOS, is_path
from experiments.trials import RESULTS


def result_file(name: str, out: Path | None, as_published: bool) -> Path:
    """Returns `out`, or else the committed file `name` if the flags are those it was made with.

    With any other flags the result goes under runs/, and `out` may not be a committed file.
    """
    # A local file or folder with a demo model's name is loaded in place of that model.
    as_published = as_published and not any(map(is_path, DEMOS))
    if out is None:
        return (RESULTS if as_published else Path("runs")) / name
    file = out.resolve()
    if file.is_relative_to(RESULTS.resolve()) and not (as_published and file.name == name):
        raise CaptioningError(
            f"{out} is among the committed results, which were made with other flags than these, "
            "so nothing was written. Leave out --out, or give it a file elsewhere."
        )
    return out

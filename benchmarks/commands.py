"""Times the commands other than `train`, each on a small and a large input, from start to exit.

    python -m benchmarks.commands RUN OTHER_RUN --data PHOTOGRAPHS

It ends with one line of JSON. Unix only. `python -m benchmarks.page` times the explorer.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import tyro
from tyro.conf import Positional

from benchmarks.timing import command_cost, processor
from captioning.config.settings import Source
from captioning.data.sources import load_dataset


def main(run: Positional[Path], other_run: Positional[Path], data: Path, large: int = 600) -> None:
    """The feature cache starts empty. Each `evaluate` fills it for the commands that follow.

    Args:
        run: A finished run, whose model is used.
        other_run: Another on the same data, for the report.
        data: A captioned data set that the runs were not trained on.
        large: The number of photographs in the large input.
    """
    examples = [x for x in load_dataset(Source(data=str(data))).examples if x.path][:large]
    found: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        environment = {"CAPTIONING_CACHE": str(root / "cache"), "CAPTIONING_METEOR": "0"}

        def timed(title: str, *arguments: object) -> None:
            found[title] = command_cost(list(map(str, arguments)), environment).seconds
            print(f"{title}: {found[title]:.1f} s", flush=True)

        for count in (10, large):
            photos = root / f"photos-{count}"
            photos.mkdir()
            for number, example in enumerate(examples[:count]):
                shutil.copy(str(example.path), photos / f"{number}.jpg")
                (photos / f"{number}.txt").write_text("\n".join(example.captions), "utf-8")
            on_all = "--data", photos, "--split", "all", "--out", root / "results"
            timed(f"data, {count} photographs", "data", photos)
            timed(f"caption, {count} photographs", "caption", run, photos)
            timed(f"evaluate, {count} photographs", "evaluate", run, *on_all)
            timed(f"evaluate again, {count} photographs", "evaluate", run, *on_all)
            some = min(count // 5, 25)
            timed(f"faithfulness, --limit {some}", "faithfulness", run, *on_all, "--limit", some)
        timed("report, one run", "report", run, "--out", root / "one.html")
        timed("report, two runs", "report", run, other_run, "--out", root / "two.html")
    print(json.dumps({"processor": processor(), "cores": os.cpu_count(), "commands": found}))


if __name__ == "__main__":
    tyro.cli(main)

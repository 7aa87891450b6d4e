"""Where the spread of CIDEr between seeds comes from.

    python -m experiments.seed_noise runs/coco-wide-soft runs/coco-wide-soft-seed*

Two equally good models write different captions for the same image, and each caption's score is
partly luck. That alone spreads their means by ``sd(residual) / sqrt(images)``. This sets the
observed spread beside that, and beside what the choice of epoch could add.
"""

import json
import sys

import numpy as np

from captioning.evaluation.metrics import scores
from captioning.runs.folder import Run
from captioning.runs.formats import read_record


def cider_by_image(run: Run) -> np.ndarray:
    images = read_record(run.evaluations / "test-details.json")["images"]
    return scores(np.array([image["tally"] for image in images]))["cider"]


def main(runs: list[Run]) -> dict[str, float]:
    table = np.array([cider_by_image(run) for run in runs])  # (seeds, images)
    seeds, images = table.shape
    residual = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    luck = np.sqrt((residual**2).sum() / (seeds - 1) / (images - 1))
    curves = [[row["val_cider"] for row in run.metrics() if "val_cider" in row] for run in runs]
    return {
        "seeds": seeds,
        "images": images,
        "observed_sd": table.mean(1).std(ddof=1),
        "sd_of_one_image": luck,
        "sd_from_luck": luck / np.sqrt(images),
        "best_minus_last_epoch_on_val": float(np.mean([max(x) - x[-1] for x in curves])),
    }


if __name__ == "__main__":
    print(json.dumps(main([Run.open(folder) for folder in sys.argv[1:]])))

"""Whether a picture is like those that a model was trained on.

A picture is represented by the mean of its cells. Training pictures lie close to a subspace, their
first principal directions. One that lies farther from it than nearly all held-back ones do is
unfamiliar.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from captioning.encoders.encoder import Grid

DIRECTIONS = 128
FALSE_ALARMS = 0.01  # of the held-back pictures
FEWEST = 100  # with fewer pictures than this, no limit can be placed


class NoveltyDetector(NamedTuple):
    centre: Tensor  # (D,)
    directions: Tensor  # (K, D), in half precision
    limit: Tensor  # (), on the distance

    @classmethod
    def fit(cls, summaries: Tensor) -> "NoveltyDetector":
        """From (pictures, D). Every third is held back, to place the limit."""
        held = torch.arange(len(summaries)) % 3 == 0
        centre = summaries[~held].mean(0)
        centred = summaries[~held] - centre
        count = min(DIRECTIONS, len(centred) // 4, centred.shape[1] // 4)
        _, vectors = torch.linalg.eigh(centred @ centred.T)  # smaller than the covariance
        directions = torch.nn.functional.normalize(vectors.flip(1)[:, :count].T @ centred, dim=1)
        unlimited = cls(centre, directions.half(), torch.zeros(()))
        limit = unlimited.distance(summaries[held]).quantile(
            1 - FALSE_ALARMS, interpolation="higher"
        )
        return unlimited._replace(limit=limit)

    def distance(self, summaries: Tensor) -> Tensor:
        centred, directions = summaries - self.centre, self.directions.float()
        return (centred - centred @ directions.T @ directions).norm(dim=1)


def mean_cells(features: Tensor, grid: Grid) -> Tensor:
    """(B, L, D) -> (B, D), on the CPU."""
    summaries = torch.empty(len(features), grid.depth)
    for summary, cells in zip(summaries, features.split(1), strict=True):
        summary.copy_(grid.normalise(cells.float()).mean(1)[0])
    return summaries


def unfamiliar(known: Sequence[NoveltyDetector], features: Tensor, grid: Grid) -> list[bool | None]:
    """Unlike each of the data sets that a model has been trained on; None if it knows of none."""
    if not known:
        return [None] * len(features)
    summaries = mean_cells(features, grid)
    return torch.stack([x.distance(summaries) > x.limit for x in known]).all(0).tolist()


def to_tensors(known: Sequence[NoveltyDetector]) -> dict[str, Tensor]:
    return {
        f"familiar.{number}.{name}": tensor
        for number, detector in enumerate(known)
        for name, tensor in detector._asdict().items()
    }


def from_tensors(tensors: Mapping[str, Tensor]) -> list[NoveltyDetector]:
    count = sum(name.startswith("familiar.") for name in tensors) // len(NoveltyDetector._fields)
    return [
        NoveltyDetector(*(tensors[f"familiar.{number}.{name}"] for name in NoveltyDetector._fields))
        for number in range(count)
    ]

"""Detects pictures that are unlike those that a model was trained on.

A picture is summarised by the mean of its cells. The training pictures lie close to the subspace of
their first principal components. A picture is unfamiliar if it lies farther from that subspace than
99% of the training pictures that were held back from the fit.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from captioning.encoders.encoder import Grid

DIRECTIONS = 128
FALSE_ALARMS = 0.01  # the share of held-back training pictures that count as unfamiliar
FEWEST = 100  # with fewer pictures than this, the limit cannot be estimated


class NoveltyDetector(NamedTuple):
    """The principal subspace of one data set, and the distance beyond which a picture is new."""

    centre: Tensor  # (D,)
    directions: Tensor  # (K, D), in half precision
    limit: Tensor  # (), on the distance

    @classmethod
    def fit(cls, summaries: Tensor) -> "NoveltyDetector":
        """Fits to `summaries` (pictures, D). Every third one is held back to set the limit."""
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
        """Each summary's distance from the subspace."""
        centred, directions = summaries - self.centre, self.directions.float()
        return (centred - centred @ directions.T @ directions).norm(dim=1)


def mean_cells(features: Tensor, grid: Grid) -> Tensor:
    """Each picture's mean normalised cell: (B, L, D) -> (B, D), on the CPU."""
    summaries = torch.empty(len(features), grid.depth)
    for summary, cells in zip(summaries, features.split(1), strict=True):
        summary.copy_(grid.normalise(cells.float()).mean(1)[0])
    return summaries


def unfamiliar(known: Sequence[NoveltyDetector], features: Tensor, grid: Grid) -> list[bool | None]:
    """Whether each picture is unlike all of the model's data sets. None if it has no detector."""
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

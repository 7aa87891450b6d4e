"""A loss term that tells the attention where to look, from COCO's boxes (Liu et al. 2017).

pip install ./examples/box_supervision
captioning train soft --data coco-5k --loss "box_supervision:BoxSupervision(weight=0.5)"
"""

from typing import Any

import torch
from torch import Tensor

from captioning import Setup
from captioning.extend import Batch, LossTerm, Trace


class BoxSupervision(LossTerm):
    """``-weight sum_i beta_i log alpha_i``, for each word that names an object with a box.

    The target beta is the share of each cell that the object's boxes cover, scaled to sum to 1.
    """

    def __init__(self, settings: Any, weight: float = 1.0) -> None:
        super().__init__(settings)
        self.weight = weight
        self.setup: Setup | None = None  # `captioning.extend.check` has no data to give

    def read_data(self, setup: Setup) -> None:
        self.setup = setup
        self.cells = torch.tensor(setup.model.encoder.boxes).flatten(0, 1)  # (L, 4)

    def forward(self, trace: Trace, batch: Batch) -> Tensor:
        beta = torch.zeros(trace.log_alpha.shape)  # (B, N, T, L), and zero for most words
        if self.setup:
            vocabulary = self.setup.model.vocabulary.words
            for b, (image, captions) in enumerate(
                zip(batch.ids, trace.tokens.tolist(), strict=True)
            ):
                for n, tokens in enumerate(captions):
                    words = [vocabulary[token] for token in tokens]
                    for t, boxes in self.setup.boxes(image, words).items():
                        beta[b, n, t, : len(self.cells)] = self.target(torch.tensor(boxes))
        return -self.weight * (beta.to(trace.log_alpha) * trace.log_alpha).sum()

    def target(self, boxes: Tensor) -> Tensor:
        """From K boxes (K, 4), each left, top, right and bottom, to a distribution over L cells."""
        top_left = torch.maximum(boxes[:, None, :2], self.cells[:, :2])  # (K, L, 2)
        bottom_right = torch.minimum(boxes[:, None, 2:], self.cells[:, 2:])
        overlap = (bottom_right - top_left).clamp(min=0).prod(-1).amax(0)  # (L,)
        covered = overlap / (self.cells[:, 2:] - self.cells[:, :2]).prod(-1)
        return covered / covered.sum().clamp(min=1e-9)

"""Self-critical training (Rennie et al. 2017), with the other samples as the baseline (Luo 2020).

grad E[r(y)]  ~  mean_k (r(y_k) - mean_{j != k} r(y_j)) grad log p(y_k),    y_k ~ p
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from captioning.data.dataset import Example, ImageId
from captioning.data.vocabulary import END, PAD, SPECIALS, Vocabulary
from captioning.evaluation.metrics import References
from captioning.model.attention.readouts import Readout
from captioning.model.decoder import Decoder
from captioning.model.generate import reorder, sample_captions
from captioning.model.teacher_forcing import Trace
from captioning.training.batches import Batch
from captioning.training.objective import Targets

SAMPLES = 5  # captions of each image


class Cider:
    """CIDEr-D with the training split's weights.

    The end token counts as a word. Without it, a caption gains by trailing off in "with a".
    """

    def __init__(self, examples: Sequence[Example], vocabulary: Vocabulary) -> None:
        self._words = vocabulary.words
        self._numbers = {example.id: number for number, example in enumerate(examples)}
        self._references = References(
            [[[*vocabulary.split(text), SPECIALS[END]] for text in e.captions] for e in examples]
        )

    def __call__(self, ids: Sequence[ImageId], tokens: Tensor) -> Tensor:
        """Scores the captions `tokens` (B, N, T) against their images' references: (B, N)."""
        images = np.repeat([self._numbers[image] for image in ids], tokens.shape[1])
        rows = tokens.flatten(0, 1).tolist()
        captions = [[self._words[token] for token in row if token != PAD] for row in rows]
        return torch.from_numpy(self._references.cider(images, captions)).view(tokens.shape[:2])


class SelfCritical:
    """A word loss on sampled captions. Each is weighted by how far it beats the others' reward."""

    def __init__(
        self, reward: Cider, readout: Readout, max_words: int, keep_cells: bool = False
    ) -> None:
        """With `keep_cells`, the gradient is that of the pass which sampled the words and cells.

        The path estimators need that. Cells sampled again would not follow p(cells | caption), and
        the gradient would be biased. The per-cell estimators sum over the cells instead.
        """
        self.reward, self.readout, self.max_words = reward, readout, max_words
        self.keep_cells = keep_cells

    def targets(self, decoder: Decoder, batch: Batch) -> Targets:
        def sample() -> Trace:
            return sample_captions(decoder, batch.features, self.readout, SAMPLES, self.max_words)

        if self.keep_cells:
            drawn = sample()
        else:
            training = decoder.training
            with torch.no_grad():
                decoder.eval()
                drawn = sample()
            decoder.train(training)
            torch.clear_autocast_cache()  # its copies of the weights were made without a gradient
            drawn = reorder(drawn, drawn.mask.sum(-1).argsort(dim=1, descending=True, stable=True))
        tokens = drawn.tokens.cpu()
        reward = self.reward(batch.ids, tokens).to(drawn.log_prob)
        others = (reward.sum(1, keepdim=True) - reward) / (SAMPLES - 1)
        sums = {
            "reward": 100 * reward.sum(),
            "drawn_captions": reward.new_tensor(reward.numel()),
            "drawn_tokens": drawn.mask.sum().to(reward.dtype),
        }
        return Targets(tokens, reward - others, sums, drawn if self.keep_cells else None)

    def cost(self, trace: Trace) -> Tensor:
        return -trace.log_prob

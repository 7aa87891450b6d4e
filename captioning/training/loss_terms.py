"""Terms that are added to the word loss. The built-in ones are written as a user's own would be."""

from collections import Counter
from typing import TYPE_CHECKING

from torch import Tensor, nn

from captioning.config.settings import Settings
from captioning.model.teacher_forcing import Trace
from captioning.system import plugins
from captioning.training.batches import Batch

if TYPE_CHECKING:
    from captioning.training.preparation import Setup


class LossTerm(nn.Module):
    """One term of the loss. Its parameters are trained, and are checkpointed with its buffers."""

    progress = 1.0  # how far training has come, from 0 to 1; the objective sets it for each step
    in_logged_loss = True  # whether the logged `loss` includes it; the gradient always does

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def read_data(self, setup: "Setup") -> None:
        """Called once before training, for a term that needs the vocabulary or the boxes."""

    def forward(self, trace: Trace, batch: Batch) -> Tensor:
        """Returns a sum over the batch's tokens, which is added to the loss."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def logged(self, name: str, value: Tensor) -> dict[str, Tensor]:
        """What to log, given the term's name and value. Each entry is divided by the tokens."""
        return {name: value}


class DoublyStochastic(LossTerm):
    """``lambda sum_i (1 - sum_t alpha_ti)^2``, equation 14 of Xu et al.

    It asks each caption to spread its attention evenly over the cells. A sentinel is no cell.
    """

    def forward(self, trace: Trace, batch: Batch) -> Tensor:
        cells = batch.features.shape[1]
        alpha = trace.log_alpha[..., :cells].exp() * trace.mask[..., None]  # (B, N, T, L)
        is_caption = trace.mask[..., :1]  # an image may have fewer than N captions
        return self.settings.doubly_stochastic * ((1 - alpha.sum(2)).square() * is_caption).sum()

    def logged(self, name: str, value: Tensor) -> dict[str, Tensor]:
        """Without its weight, so that runs with different weights can be compared."""
        return {"penalty": value / self.settings.doubly_stochastic}


class Focus(LossTerm):
    """``lambda H(alpha)``: a penalty on the attention's entropy, which sharpens a soft map."""

    in_logged_loss = False

    def forward(self, trace: Trace, batch: Batch) -> Tensor:
        return self.settings.focus * entropy(trace)


class EntropyReward(LossTerm):
    """``-lambda H(alpha)``, which keeps hard attention exploring (Xu et al., section 4.1)."""

    in_logged_loss = False

    def forward(self, trace: Trace, batch: Batch) -> Tensor:
        fading = 1 - self.progress if self.settings.entropy_decay else 1
        return -self.settings.entropy_weight * fading * entropy(trace)


def entropy(trace: Trace) -> Tensor:
    """The attention's entropy in nats, summed over the tokens. Padding has a log_alpha of zero."""
    return -(trace.log_alpha.exp() * trace.log_alpha).sum()


def find_term(name: str) -> type[LossTerm]:
    return plugins.find("--loss", name, {}, LossTerm)


def build_terms(settings: Settings) -> nn.ModuleDict:
    """The terms that the settings ask for, by name. A second term of one class is `Name-2`."""
    hard = settings.attention == "hard"
    weights: dict[type[LossTerm], float] = {
        DoublyStochastic: settings.doubly_stochastic,
        Focus: 0 if hard else settings.focus,
        EntropyReward: settings.entropy_weight if hard else 0,
    }
    classes = [term for term, weight in weights.items() if weight]
    terms, counts = nn.ModuleDict(), Counter[str]()
    for term in [*classes, *map(find_term, settings.loss)]:
        name = term.__name__
        counts[name] += 1
        terms[name if counts[name] == 1 else f"{name}-{counts[name]}"] = term(settings)
    return terms

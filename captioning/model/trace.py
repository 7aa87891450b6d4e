"""What forcing, sampling and search return."""

from typing import NamedTuple

from torch import Tensor


class Trace(NamedTuple):
    """Captions, with all that went into each word. Values outside the mask are zero."""

    tokens: Tensor  # (B, N, T), the end token included
    mask: Tensor  # (B, N, T)
    log_prob: Tensor  # (B, N, T), of each token
    mean_log_prob: Tensor  # (B, N, T), over the vocabulary
    log_alpha: Tensor  # (B, N, T, L), where it would look
    weights: Tensor  # (B, N, T, L), what it took
    log_pick: Tensor  # (B, N, T), the log-probability of that pick
    gate: Tensor  # (B, N, T)

    @property
    def entropy(self) -> Tensor:
        """(B, N, T), of the attention, in nats."""
        return -(self.log_alpha.exp() * self.log_alpha).sum(-1)

    def masked(self) -> "Trace":
        """Sets, in place, all that is outside the mask to zero."""
        outside = ~self.mask
        for column in self:
            column[outside] = 0
        return self


class CellLogProbs(NamedTuple):
    """Captions under `votes`, with what each cell makes of each word. Zero outside the mask."""

    tokens: Tensor  # (B, N, T)
    mask: Tensor  # (B, N, T)
    log_prob: Tensor  # (B, N, T, L), of the token, had that cell been read
    mean_log_prob: Tensor  # (B, N, T, L), over the vocabulary
    log_alpha: Tensor  # (B, N, T, L)
    drawn: Tensor  # (B, N, T, K), cells drawn from it

    @property
    def posterior(self) -> Tensor:
        """(B, N, T, L): ``alpha_i p(word | i) / p(word)``, the cell that a word came from."""
        return (self.log_alpha + self.log_prob).softmax(-1)

    def as_trace(self, log_prob: Tensor, mean_log_prob: Tensor) -> Trace:
        """With one figure (B, N, T) for each word, made of those of its cells."""
        ones = self.mask.to(log_prob.dtype)
        words = log_prob * ones, mean_log_prob * ones
        alpha = self.log_alpha.exp() * ones[..., None]
        return Trace(self.tokens, self.mask, *words, self.log_alpha, alpha, 0 * ones, ones)

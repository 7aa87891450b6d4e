"""Keeps a steered caption from naming one thing twice.

A model that sees one object alone reads it for every word, and writes "a bowl of broccoli and
broccoli". So a recent word may not come again, nor may the words that are most like it.
"""

from torch import Tensor, nn
from torch.nn import functional as F

from captioning.data.vocabulary import PAD, SPECIALS
from captioning.model.decoder import Decoder

RECENT = 10  # a word is banned for this many words after it was written
ALIKE = 3  # similar words that are banned with it, such as horses and pony for horse
COMMON = len(SPECIALS) + 8  # the first tokens are the commonest, such as "a", and always allowed
FEWEST_WORDS = 200  # a smaller vocabulary, of scenes or of letters, has to use its words again


class RecentWords:
    """A ban for beam search. Two words are alike if `decoder` has similar vectors for them."""

    def __init__(self, decoder: Decoder) -> None:
        output = getattr(decoder, "output", None)  # a plug-in need not have one
        table = (output if isinstance(output, nn.Linear) else decoder.embedding).weight
        self.vectors = F.normalize(table - table.mean(0), dim=1)  # (V, E)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Returns the tokens (B, N, K) that may not follow the captions `tokens` (B, N, T)."""
        words, places = tokens[..., -RECENT:].unique(return_inverse=True)
        alike = (self.vectors[words] @ self.vectors.T).topk(1 + ALIKE).indices  # itself first
        alike = alike.where((alike >= COMMON) & (words[:, None] >= COMMON), PAD)
        return alike[places].flatten(2)

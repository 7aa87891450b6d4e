"""Teacher forcing: run the decoder along given captions."""

from dataclasses import dataclass

from torch import Tensor

from captioning.data.vocabulary import PAD
from captioning.model.attention import readouts
from captioning.model.attention.readouts import Expected, Readout
from captioning.model.decoder import Decoder
from captioning.model.packing import Packing
from captioning.model.trace import CellLogProbs, Trace
from captioning.model.votes import Votes


@dataclass(frozen=True)
class Forcing:
    """A decoder, some images and their captions. What is read is left to the caller."""

    decoder: Decoder
    features: Tensor  # (B, L, D)
    tokens: Tensor  # (B, N, T) on the CPU, ending in the end token, and padded
    visible: Tensor | None = None  # (L,), the cells that may be seen, if not all

    def trace(self, readout: Readout, copies: int = 1) -> Trace:
        """Each caption is run `copies` times, in adjacent slots, under one dropout mask."""
        decoder = self.decoder
        packing = Packing(self.tokens, self.features.device, copies)
        words = decoder.embed(packing.previous, copies)
        memory = decoder.prepare(self.features, self.visible)
        hidden, glance = decoder.along(memory, words, packing, readout)
        deep = decoder.emit(packing.real(words.embedding), hidden, glance.context, copies)
        log_prob, mean_log_prob = decoder.output.log_probs(deep, packing.targets)
        looks = glance.log_alpha, glance.weights, glance.log_pick, glance.gate
        columns = map(packing.padded, (log_prob, mean_log_prob, *looks))
        return Trace(packing.tokens, packing.tokens != PAD, *columns)

    def ballot(self, draws: int = 0) -> CellLogProbs:
        """Every cell tried for every word, in one pass. Only `votes` can do that."""
        decoder = self.decoder
        if not isinstance(decoder, Votes):
            raise TypeError("A ballot needs the votes decoder. Set needs_votes on the estimator.")
        packing = Packing(self.tokens, self.features.device)
        words = decoder.embed(packing.previous)
        memory = decoder.prepare(self.features, self.visible)
        hidden, glance = decoder.along(memory, words, packing, Expected())
        suggested = decoder.suggest(packing.real(words.embedding), hidden)
        tables = decoder.output.log_probs_of_sums(
            packing.by_image(suggested), memory.values, packing.by_image(packing.targets)
        )
        looks = glance.log_alpha, readouts.draw(glance.log_alpha, draws)
        columns = map(packing.padded, (*map(packing.from_images, tables), *looks))
        return CellLogProbs(packing.tokens, packing.tokens != PAD, *columns)

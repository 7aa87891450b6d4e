"""Which pixels a word depends on, measured through the encoder and the decoder together.

Captum explains one output for each call, and occludes by a sliding window. Here all the words of
a caption share their forward passes, and what is occluded is each cell's own box.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from captioning.config.options import check_range
from captioning.data.vocabulary import START
from captioning.encoders.tiles import pixel_spans
from captioning.model.attention.readouts import Argmax, Expected, Forced, Readout
from captioning.system import devices
from captioning.system.errors import CaptioningError

if TYPE_CHECKING:
    from captioning.inference.captioner import Captioner

Method = Literal["gradient", "occlusion", "integrated-gradients"]
METHODS: tuple[Method, ...] = get_args(Method)
GREY = 0.5
STEPS = 32  # points on the path of integrated gradients


class Words(NamedTuple):
    """One caption, under each of B inputs. With a sentinel, L is one more than the cells."""

    log_prob: Tensor  # (B, T)
    weights: Tensor  # (B, T, L), what was read
    alpha: Tensor  # (B, T, L), the attention distribution


class BoxMasks:
    """Boxes (..., 4) as masks on a square picture, each the product of its rows and columns."""

    def __init__(self, boxes: np.ndarray, image: Tensor) -> None:
        spans = pixel_spans(boxes.reshape(-1, 4), image.shape[-1])
        self.down, self.across = (torch.from_numpy(span).to(image) for span in spans)
        self.areas = (self.down.sum(1) * self.across.sum(1)).clamp(min=1)  # in pixels

    def __len__(self) -> int:
        return len(self.down)

    def inside(self, boxes: slice | Tensor) -> Tensor:
        """(n, S, S): whether each pixel is in each of these boxes."""
        return self.down[boxes, :, None] * self.across[boxes, None, :] > 0

    def sums(self, pixels: Tensor) -> Tensor:
        """(W, S, S) -> (W, L)."""
        return (self.down @ pixels * self.across).sum(-1)

    def spread(self, amounts: Tensor) -> Tensor:
        """(W, L) -> (W, S, S), with each amount spread evenly over its box."""
        return (self.down.T * (amounts / self.areas)[:, None]) @ self.across


@dataclass(frozen=True)
class Probe:
    """A model that is led through one caption, on pictures and features of the caller's making."""

    model: "Captioner"
    tokens: Sequence[int]
    readout: Readout
    visible: Tensor | None = None

    def holding(self, weights: Tensor) -> "Probe":
        """Reads `weights`, (B or 1, T, L), wherever its attention would go."""
        return replace(self, readout=Forced(weights, self.readout))

    def on_features(self, features: Tensor, first: Tensor | None = None) -> Words:
        """From (B, rows, columns, D). The first state is made from `first`, if that is given."""
        decoder, device = self.model.decoder.eval(), features.device
        tokens = torch.tensor([START, *self.tokens], device=device).expand(len(features), -1)
        steps = []
        with devices.autocast(device, self.model.encoder.precision):
            memory = decoder.prepare(features, self.visible)
            origin = memory if first is None else decoder.prepare(first, self.visible)
            state = decoder.start(origin, 1)
            for t, word in enumerate(tokens[:, :-1].split(1, dim=1)):
                position = torch.full_like(word, t)
                state, logits, attention = decoder.step(memory, state, word, position, self.readout)
                log_prob = logits.log_softmax(-1, dtype=decoder.dtype)[..., self.tokens[t]]
                steps.append((log_prob, attention.weights, attention.log_alpha.exp()))
        return Words(*(torch.cat(column, dim=1) for column in zip(*steps, strict=True)))

    @torch.no_grad()
    def greyed(self, image: Tensor, masks: Iterable[Tensor]) -> Tensor:
        """Log-probabilities (B, T), with `image` grey where each mask is true.

        The masks come in batches of (n, S, S).
        """
        encoder = self.model.encoder
        parts = (part for batch in masks for part in batch.split(encoder.batch_size))
        features = [encoder(image.masked_fill(part[:, None], GREY)) for part in parts]
        return self.on_features(torch.cat(features)).log_prob

    def gradients(self, images: Tensor, weights: Tensor, words: Sequence[int]) -> Tensor:
        """(W, 3, S, S): of each word's log-probability, summed over `images` with `weights`."""
        total = images.new_zeros(len(words), *images.shape[1:])
        size = self.model.encoder.batch_size
        for part, shares in zip(images.split(size), weights.split(size), strict=True):
            with torch.enable_grad():
                part = part.detach().requires_grad_()
                log_probs = self.on_features(self.model.encoder(part)).log_prob
                outputs = [(log_probs[:, word] * shares).sum() for word in words]
            for gradient, output in zip(total, outputs, strict=True):
                found = torch.autograd.grad(output, part, retain_graph=True, materialize_grads=True)
                gradient += found[0].sum(0)
        return total

    def saliency(self, image: Tensor, words: Sequence[int]) -> Tensor:
        """(W, S, S): the gradient's length at each pixel (Simonyan et al. 2014)."""
        return self.gradients(image, image.new_ones(1), words).norm(dim=1)

    def integrated_gradients(self, image: Tensor, words: Sequence[int], steps: int) -> Tensor:
        """(W, S, S), from a grey picture (Sundararajan et al. 2017), by Gauss-Legendre."""
        nodes, weights = (image.new_tensor(x) for x in np.polynomial.legendre.leggauss(steps))
        path = GREY + (nodes[:, None, None, None] + 1) / 2 * (image - GREY)
        return (self.gradients(path, weights / 2, words) * (image - GREY)).sum(1)

    def occlusion(self, image: Tensor, boxes: BoxMasks) -> Tensor:
        """(T, L): the nats that each word loses when each box is grey."""
        size = self.model.encoder.batch_size
        masks = (boxes.inside(slice(n, n + size)) for n in range(0, len(boxes), size))
        whole = self.greyed(image, [torch.zeros_like(image[:, 0], dtype=torch.bool)])
        return (whole - self.greyed(image, masks)).T

    def steadied(self, own: Words) -> tuple["Probe", "Probe"]:
        """For changed pictures: a probe that may look elsewhere, and one for gradients.

        No gradient sees a hard model jump to another cell, so the second holds its `own` cells.
        Cells that were drawn at random are held in both, or the draws would drown the change.
        """
        if not (own.weights.amax(-1) == 1).all() or isinstance(self.readout, Expected):
            return self, self
        held = self.holding(own.weights)
        chosen_by = self.readout.otherwise if isinstance(self.readout, Forced) else self.readout
        return (self if isinstance(chosen_by, Argmax) else held), held


@torch.no_grad()
def attribute(probe: Probe, image: Tensor, method: str, steps: int = STEPS) -> np.ndarray:
    """(words, rows, columns), for the picture (1, 3, S, S)."""
    if method not in METHODS:
        raise CaptioningError(
            f"The method cannot be {method!r}. Choose from: {', '.join(METHODS)}."
        )
    check_range("steps", steps)
    encoder, words = probe.model.encoder, range(len(probe.tokens))
    boxes = BoxMasks(encoder.boxes, image)
    free, held = probe.steadied(probe.on_features(encoder(image)))
    if method == "occlusion":
        found = free.occlusion(image, boxes)
    elif method == "gradient":
        found = boxes.sums(held.saliency(image, words)) / boxes.areas
    else:
        found = boxes.sums(held.integrated_gradients(image, words, steps))
    return found.unflatten(1, encoder.shape[:2]).cpu().numpy()
